import json
import random
from itertools import islice

import numpy as np
import pytest
from transformers import AutoConfig

from tests import tiny
from tests.training.runs import interrupt, run
from uptrain.data.mixture import Mixture
from uptrain.data.parts import Cursor
from uptrain.data.reading import Reading
from uptrain.data.sources import documents
from uptrain.engine.schedule import Schedule
from uptrain.errors import UserError
from uptrain.settings import TrainSettings
from uptrain.training.corpus import Corpus, write_corpus
from uptrain.training.job import check_inputs


def text_file(file, texts):
    return tiny.write_jsonl(file, [{"text": text} for text in texts])


def corpus_of(folder, data, steps):
    mixture, schedule = Mixture.of(data), Schedule(seq_len=32, sequences_per_step=4, steps=steps)
    write_corpus(folder, mixture, schedule, 0, tiny.tokenizer(), None)
    return Corpus(folder, mixture, schedule, 0)


def all_batches(corpus):
    with corpus.streaming(tiny.tokenizer()):
        for step in range(corpus.schedule.steps):
            corpus.prepare(step)
            yield corpus.batch(corpus.schedule.sequences(step))


def numbers_in(batches):
    """Each document is its number between two bars, many times over."""
    texts = (tiny.tokenizer().decode(ids) for batch in batches for ids in batch.token_ids.split(32))
    return {piece for text in texts for piece in text.split("|")[1:-1] if piece.isdigit()}


@pytest.fixture
def numbered(tmp_path, monkeypatch):
    monkeypatch.setattr("uptrain.data.tokens.HELD_OUT_TOKENS", 100)
    monkeypatch.setattr("uptrain.data.tokens._PIECE_CHARACTERS", 100)
    return text_file(tmp_path / "numbered.jsonl", [f"|{number}|" * 6 for number in range(1000, 1200)])


@pytest.mark.parametrize("seed", range(10))
def test_every_stretch_of_a_mixture_keeps_its_weights_and_skips_nothing(seed):
    chooser = random.Random(seed)
    weights = [chooser.uniform(0.1, 5) for _ in range(chooser.randint(2, 5))]
    mixture = Mixture.of(",".join(f"source{n}={weight}" for n, weight in enumerate(weights)))
    counts = [0] * len(weights)
    for sequence in range(300):
        source, number = mixture.place(sequence)
        assert number == counts[source]
        counts[source] += 1
        assert counts == pytest.approx([(sequence + 1) * weight / sum(weights) for weight in weights], abs=2)


@pytest.mark.parametrize("data", ["a,b/=3,o/n:c=1", "a,b/ = 75%, o/n:c = 25%", {"a,b/": 0.75, "o/n:c": 0.25}])
def test_mixtures_as_people_write_them(data):
    mixture = Mixture.of(TrainSettings(model="m", out="o", tokens=1, data=data).data)
    assert (mixture.sources, mixture.counts(100)) == (["a,b/", "o/n:c"], [75, 25])


@pytest.mark.parametrize("path", ["year=2024", "year=2024,month=3"])
def test_a_folder_that_looks_like_a_mixture_is_a_folder(path, tmp_path):
    (tmp_path / path).mkdir()
    assert Mixture.of(path).sources == [path] and Mixture.of(f"*{path[1:]}").sources == [f"*{path[1:]}"]


@pytest.mark.parametrize(
    "data", ["a=1,b=0", "a=1,b=-2", "a=1,a=2", "a=1,b=1.2.3", "a=1,b=2,c", "a=1,b", "a=0", "a=1,b=1e999"]
)
def test_bad_mixtures_are_refused(data):
    with pytest.raises(UserError, match="mixture"):
        Mixture.of(data)


def test_a_small_source_keeps_its_share_by_repeating_and_that_is_announced(corpus, tmp_path, caplog):
    digits = text_file(tmp_path / "digits.jsonl", [f"{number}" * 9 for number in range(10, 30)])
    batches = list(all_batches(corpus_of(tmp_path / "store", f"{corpus}=1,{digits}=3", steps=10)))
    texts = [tiny.tokenizer().decode(ids) for batch in batches for ids in batch.token_ids.split(32)]
    assert np.mean([any(map(str.isdigit, text)) for text in texts]) == 0.75
    assert caplog.text.count("the budget repeats them") == 1 and "digits.jsonl has" in caplog.text


def test_self_can_be_one_source_of_a_mixture(converted, corpus):
    assert (run(converted, f"self=1,{corpus}=1") / "model.safetensors").exists()


def test_what_one_source_holds_out_no_other_trains_on(numbered, tmp_path):
    (tmp_path / "reversed.jsonl").write_text("".join(reversed(numbered.read_text().splitlines(keepends=True))))
    corpus = corpus_of(tmp_path / "store", f"{numbered}=1,reversed.jsonl=1", steps=150)
    held_out, trained = numbers_in(corpus.held_out), numbers_in(all_batches(corpus))
    assert {"1000", "1199"} <= held_out and len(trained) > 190 and not held_out & trained


def test_a_streamed_source_goes_through_its_text_again_and_never_its_held_out_part(
    numbered, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("uptrain.data.parts.PART_TOKENS", 2048)
    corpus = corpus_of(tmp_path / "store", str(numbered), steps=150)
    assert [part.name for part in tmp_path.glob("store/*/part-*")] == ["part-0"]
    held_out, trained = numbers_in(corpus.held_out), numbers_in(all_batches(corpus))
    assert "1000" in held_out and len(trained) > 190 and not held_out & trained
    assert "has run out" in caplog.text


def test_a_streamed_run_keeps_few_parts_and_resumes_to_the_same_weights(converted, numbered, tmp_path, monkeypatch):
    monkeypatch.setattr("uptrain.data.parts.PART_TOKENS", 512)
    options = {"tokens": 128 * 40, "save_every": 3}
    interrupt(monkeypatch, 26, converted, numbered, **options)
    kept = {part.name for part in tmp_path.glob("out.partial/corpus/*/part-*")}
    assert {"part-0", "part-5", "part-6"} <= kept <= {"part-0", "part-5", "part-6", "part-7"}
    tiny.assert_same_weights(run(converted, numbered, **options), run(converted, numbered, "straight", **options))


def test_bad_records_deep_in_a_streamed_source_are_named_and_survived_through_a_resume(
    converted, numbered, monkeypatch, caplog
):
    monkeypatch.setattr("uptrain.data.parts.PART_TOKENS", 512)
    lines = numbered.read_text().splitlines(keepends=True)
    bad = ["{broken\n", '{"messages": [{"role": "user", "content": "Hi"}]}\n', '{"input_ids": [9999]}\n']
    numbered.write_text("".join([*lines[:60], *bad, *lines[60:]]))
    options = {"tokens": 128 * 28, "save_every": 3}
    interrupt(monkeypatch, 22, converted, numbered, **options)
    assert all(words in caplog.text for words in ("line 61", "line 62", "[9999]", "3 fault(s)"))
    tiny.assert_same_weights(run(converted, numbered, **options), run(converted, numbered, "straight", **options))


def test_a_stream_goes_on_from_its_place_without_opening_the_files_that_it_has_finished(tmp_path, monkeypatch):
    monkeypatch.setattr("uptrain.data.sources._OPEN_FILES", 2)
    files = [text_file(tmp_path / f"data/{n}.jsonl", [f"{n} {row}" for row in range(3 + n)]) for n in range(6)]
    whole, cursor = list(documents("data")), Cursor("data", Reading())
    read = list(islice(cursor.to_the_end(), 20))
    assert list(Cursor("data", Reading()).to_the_end(20)) == whole[20:]  # As release 0.1.0 stored its place.
    place = json.loads(json.dumps(cursor.place))
    finished = {text[0] for text in read} - {text[0] for text in whole[18:]}
    for number in finished:
        files[int(number)].write_text("{broken")
    assert finished and list(Cursor("data", Reading()).to_the_end(place)) == whole[20:]


def test_a_bad_record_that_is_read_before_the_first_step_is_refused(converted, numbered):
    numbered.write_text(numbered.read_text() + "{broken\n")
    with pytest.raises(UserError, match="line 201"):
        run(converted, numbered, tokens=128 * 100)


@pytest.mark.parametrize("data", ["web/=1", "web/ = 100%", {"web/": 3}])
def test_a_mixture_of_one_is_its_source(data):
    assert Mixture.of(TrainSettings(model="m", out="o", tokens=1, data=data).data) == Mixture.of("web/")


def test_every_sequence_starts_with_bos_and_no_label_is_lost(corpus, tmp_path):
    mixture, schedule = Mixture.of(str(corpus)), Schedule(seq_len=32, sequences_per_step=8, steps=1)
    write_corpus(tmp_path / "store", mixture, schedule, 0, tiny.tokenizer(bos=True), None)
    plain, opened = (Corpus(tmp_path / "store", mixture, schedule, 0, opening=opening) for opening in ([], [0]))
    before, after = plain.batch(range(8)), opened.batch(range(8))
    assert before.token_ids[::32].any() and before.labels.equal(after.labels)
    assert not any(batch.token_ids[batch.positions == 0].any() for batch in (after, *opened.held_out))


def test_self_is_refused_if_it_would_take_days_but_only_for_its_own_share(converted, corpus):
    config = AutoConfig.from_pretrained(converted)
    with pytest.raises(UserError, match="over a day to write 2B tokens"):
        check_inputs(TrainSettings(model=converted, out="out", tokens="2B"), config)
    check_inputs(TrainSettings(model=converted, out="out", tokens="2B", data=f"self=1,{corpus}=999"), config)
    with pytest.raises(UserError, match="over a day"):
        check_inputs(TrainSettings(model=converted, out="out", tokens="500M"), AutoConfig.for_model("llama"))
