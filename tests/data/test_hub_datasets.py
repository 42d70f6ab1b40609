"""Datasets by name, through the real clients, from a local stand-in for the hub."""

import gzip
import json
import signal
from itertools import islice
from pathlib import Path
from random import Random
from unittest.mock import Mock

import pyarrow.parquet
import pytest

from tests import launches, local_hub, tiny
from tests.training.runs import column, interrupt, run
from uptrain.checkpoint.manifest import read_manifest
from uptrain.data.faults import Skipped
from uptrain.data.parts import Cursor, Parts
from uptrain.data.reading import Reading
from uptrain.data.sources import documents
from uptrain.errors import Terminated, UserError

NAME, SHARDS, ROWS = "owner/corpus", 7, 12
SMALL = {"parts.PART_TOKENS": 256, "tokens.HELD_OUT_TOKENS": 16, "tokens._PIECE_CHARACTERS": 50}
SMALL |= {"sources._OPEN_HUB_SHARDS": 2}
OPTIONS = {"tokens": 128 * 14, "loss": "ce"}
both_formats = pytest.mark.parametrize("suffix", ["jsonl.gz", "parquet"])


@pytest.fixture
def hub(monkeypatch, tmp_path):
    for name, value in SMALL.items():
        monkeypatch.setattr(f"uptrain.data.{name}", value)
    with local_hub.serving(monkeypatch, tmp_path / "hub-cache") as running:
        yield running


def texts_of(shard, words="a cat sees the river"):
    return [f"{shard} {row} {words}, and so on, and on." for row in range(ROWS)]


def file_of(shard, suffix="jsonl.gz"):
    return f"data/train-{shard}.{suffix}"


def publish(hub, suffix="jsonl.gz", **words):
    Path("published/data").mkdir(parents=True, exist_ok=True)
    for shard in range(SHARDS):
        file, records = Path("published", file_of(shard, suffix)), [{"text": t} for t in texts_of(shard, **words)]
        if suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, row_group_size=5)
        else:
            file.write_bytes(gzip.compress("".join(json.dumps(each) + "\n" for each in records).encode(), mtime=0))
    return hub.publish(NAME, Path("published"))


def describe(*configs):
    Path("published").mkdir(exist_ok=True)
    Path("published/README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")


def late_file():
    """One that a run reaches only after some steps. The first file is read when the dataset is opened."""
    return file_of(list(dict.fromkeys(text[0] for text in documents(NAME) if text[0] != "0"))[3])


IN_FILE_ORDER = [text for shard in range(SHARDS) for text in texts_of(shard)]


@both_formats
def test_every_row_comes_once_and_shuffled_though_the_hub_pages_throttles_and_cuts(suffix, hub, caplog):
    publish(hub, suffix)
    hub.throttled = 1
    hub.cuts.update({file_of(1, suffix): 1, file_of(2, suffix): 8})  # The client itself tries six times.
    found = list(documents(NAME))
    assert sorted(found) == sorted(IN_FILE_ORDER) and not hub.cuts.total() and "is asked again" in caplog.text
    assert found[0][0] != found[1][0] and found[0] != IN_FILE_ORDER[0] and found == list(documents(NAME))


@both_formats
def test_a_stream_goes_on_from_its_own_state_and_fetches_no_finished_shard(suffix, hub):
    publish(hub, suffix)
    whole, place = list(documents(NAME)), None
    for start in range(0, 66, 11):
        hub.downloads.clear()
        cursor = Cursor(NAME, Reading())
        assert list(islice(cursor.to_the_end(place), 11)) == whole[start : start + 11]
        place = json.loads(json.dumps(cursor.place))
    assert set(hub.downloads) == {file_of(text[0], suffix) for text in whole[55:66]}


def test_a_connection_lost_within_a_shard_loses_and_repeats_no_row(hub, monkeypatch, caplog):
    """In the middle of a compressed chunk, where the library's own retry would drop what it had read."""
    monkeypatch.setattr("fsspec.spec.AbstractBufferedFile.DEFAULT_BLOCK_SIZE", 2**13)
    texts = [Random(number).randbytes(300).hex() for number in range(900)]
    plain = tiny.write_jsonl(Path("plain.jsonl"), [{"text": text} for text in texts])
    describe({"config_name": "default", "data_files": "a.jsonl.gz", "chunksize": 2**17})
    Path("published/a.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    hub.publish(NAME, Path("published"))
    stream = documents(NAME)
    first = list(islice(stream, 50))
    hub.cuts["a.jsonl.gz"] = 8
    assert [*first, *stream] == texts and "is asked again" in caplog.text


def test_a_config_a_split_a_field_and_a_revision_can_be_named(hub):
    for language in ("en", "fr"):
        tiny.write_jsonl(Path(f"published/{language}.jsonl"), [{"text": "a", "story": language}])
    describe(*({"config_name": n, "data_files": [{"split": "extra", "path": f"{n}.jsonl"}]} for n in ("en", "fr")))
    commit = hub.publish(NAME, Path("published"))
    tiny.write_jsonl(Path("published/fr.jsonl"), [{"text": "a", "story": "later"}])
    hub.publish(NAME, Path("published"))
    assert [list(documents(f"{name}:fr:extra#story")) for name in (f"{NAME}@{commit}", NAME)] == [["fr"], ["later"]]
    for data, cause in (("owner/other", "401"), (f"{NAME}@none", "Revision"), (f"{NAME}:de", "'de' not found")):
        with pytest.raises(UserError, match=f"can't be streamed.*{cause}"):
            documents(data)
    hub.stop()
    with pytest.raises(UserError, match=r"can't be streamed.*refused"):
        documents(NAME)


@pytest.mark.parametrize("damage", [gzip.compress(b"{broken"), b"not gzip"], ids=["text", "compression"])
def test_a_damaged_shard_costs_only_itself(damage, hub, caplog):
    publish(hub)
    Path("published", file_of(5)).write_bytes(damage)
    hub.publish(NAME, Path("published"))
    assert set(documents(NAME, Skipped(NAME))) == set(IN_FILE_ORDER) - set(texts_of(5)) and "shard 6" in caplog.text
    with pytest.raises(UserError, match="shard 6 can't be read"):
        list(documents(NAME))


def test_an_outage_saves_and_stops_and_the_run_resumes_on_its_own_commit(hub, converted, monkeypatch):
    commit, real = publish(hub), Parts.open
    straight = run(converted, NAME, "straight", **OPTIONS)

    def leave_at_the_fourth_step(self, sequences):
        hub.is_away |= sequences[0] == 12
        real(self, sequences)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"stopped supplying.*is saved") as stop:
        patch.setattr(Parts, "open", leave_at_the_fourth_step)
        run(converted, NAME, **OPTIONS)
    done = column(Path("out.partial"), "step")[-1]
    assert done >= 4 and f"Step {done} is" in str(stop.value) and Path(f"out.partial/step-{done}").exists()
    hub.is_away = False
    publish(hub, words="the branch has moved")
    local_hub.forget_datasets()
    tiny.assert_same_weights(run(converted, NAME, **OPTIONS), straight)
    assert read_manifest(Path("out")).stages[-1].settings["survey"][0]["commit"] == commit


def test_sigterm_during_an_outage_saves_without_waiting_for_the_hub(hub, converted, monkeypatch):
    publish(hub)
    hub.failures[late_file()] = 503
    monkeypatch.setattr("uptrain.data.hub._PAUSES_IN_READING", (10**6,))
    real = Parts.is_written

    def is_written(self, part):
        if not (written := real(self, part)):
            signal.raise_signal(signal.SIGTERM)
        return written

    monkeypatch.setattr(Parts, "is_written", is_written)
    with pytest.raises(Terminated):
        run(converted, NAME, **OPTIONS)
    assert Path(f"out.partial/step-{column(Path('out.partial'), 'step')[-1]}").exists()


def test_a_run_whose_tokens_are_all_stored_resumes_without_the_hub(hub, converted, monkeypatch):
    publish(hub)
    monkeypatch.setattr("uptrain.data.parts.PART_TOKENS", 2**20)
    interrupt(monkeypatch, 3, converted, NAME, save_every=2, **OPTIONS)
    hub.stop()
    local_hub.forget_datasets()
    assert column(run(converted, NAME, **OPTIONS), "step")[-1] == 14


def test_a_released_run_goes_on_in_file_order_from_its_count_of_documents(hub, converted, monkeypatch):
    """That release's record has no survey, and its parts hold a count."""
    publish(hub)
    with monkeypatch.context() as patch:
        patch.setattr("uptrain.training.job.surveyed", lambda *_: None)
        straight = run(converted, NAME, "straight", **OPTIONS)
        interrupt(patch, 5, converted, NAME, save_every=2, **OPTIONS)
    for file in Path("out.partial").glob("corpus/*/*/position.json"):
        ((shard, place),) = json.loads(file.read_text())["open"]
        file.write_text(str(shard * ROWS + place["rows"]))
    tiny.assert_same_weights(run(converted, NAME, **OPTIONS), straight)
    assert list(documents(NAME, reading=Reading(in_file_order=True))) == IN_FILE_ORDER


WITH_SMALL_PARTS = f"""
import sys
import pytest
from tests import local_hub
from uptrain.cli import main
patch = pytest.MonkeyPatch().setattr
local_hub.without_pauses(patch)
for name, value in {SMALL}.items():
    patch(f"uptrain.data.{{name}}", value)
print("status", main(sys.argv[1:]), flush=True)
"""


def test_an_outage_stops_every_process_at_the_same_saved_step(hub, converted, tmp_path):
    publish(hub)
    hub.failures[late_file()] = 503
    Path("small.py").write_text(WITH_SMALL_PARTS)
    flags = ["--model", converted, "--data", NAME, "--tokens", OPTIONS["tokens"], "--loss", "ce", "--out", "out"]
    flags += ["--seq-len", 32, "--batch-tokens", 128, "--learning-rate", 3e-3]
    environment = launches.ON_CPU | local_hub.environment(hub, tmp_path / "hub-home") | {"PYTHONPATH": str(tiny.ROOT)}
    launched = launches.launch(launches.two("fsdp"), "train", *flags, program=["small.py"], environment=environment)
    output = launches.finish(launched)
    assert output.count("The hub has stopped supplying") == 2, output
    done = column(Path("out.partial"), "step")[-1]
    assert done > 0 and output.count(f"Step {done} is saved") == output.count("status 1") == 2
    hub.failures.clear()
    resumed, straight = (column(run(converted, NAME, out, **OPTIONS), "loss") for out in ("out", "straight"))
    assert resumed == pytest.approx(straight, rel=launches.ROUNDING)


def test_a_stop_before_any_save_keeps_the_stored_tokens_when_the_branch_moves(hub, converted, monkeypatch):
    commit = publish(hub)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("uptrain.engine.trainer.Trainer.step", Mock(side_effect=MemoryError))
        run(converted, NAME, **OPTIONS)
    publish(hub, words="the branch has moved")
    local_hub.forget_datasets()
    monkeypatch.setattr("uptrain.training.job.write_corpus", Mock(side_effect=AssertionError))
    assert read_manifest(run(converted, NAME, **OPTIONS)).stages[-1].settings["survey"][0]["commit"] == commit
