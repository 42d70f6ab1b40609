"""Models and data are known by their content."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import tiny
from tests.conversions import grouped
from tests.training.runs import interrupt, run
from uptrain.checkpoint.loading import load_model
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.reader import open_checkpoint
from uptrain.cli import main
from uptrain.data.identity import data_identity
from uptrain.data.seen import Hasher, Seen
from uptrain.engine.trainer import Trainer
from uptrain.errors import UserError
from uptrain.training.corpus import Corpus


def new_weights(folder):
    tiny.save(tiny.model(seed=1, num_key_value_heads=tiny.config_of(folder)["num_key_value_heads"]), folder)


def new_tokenizer(folder):
    tiny.tokenizer(bos=True).save_pretrained(folder)


@pytest.mark.parametrize("change", [new_weights, new_tokenizer, lambda it: tiny.edit_config(it, rms_norm_eps=0.1)])
def test_a_changed_source_is_the_teacher_only_if_it_is_named(change, source, converted, corpus):
    change(source)
    with pytest.raises(UserError, match=r"--teacher.*not the model that it was made from"):
        run(converted, corpus)
    assert run(converted, corpus, teacher=source).exists()


def test_a_source_is_found_from_anywhere_and_also_nearby_on_another_machine(corpus, tmp_path, monkeypatch):
    converted = grouped(tiny.save(tiny.model(), tmp_path / "models/deep/mine"), 2, out=tmp_path / "work/converted")
    (tmp_path / "models/deep/mine/notes.txt").write_text("This is no part of the model.")
    first = run(converted, corpus, "first")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another-cache"))
    Path("models/deep/mine").rename("work/mine")
    tiny.assert_same_weights(run(converted, corpus, "second"), first)


def test_no_file_of_a_checkpoint_holds_a_local_path(source, corpus, tmp_path):
    tiny.edit_config(source, _name_or_path=str(source))
    settings = json.loads((source / "tokenizer_config.json").read_text())
    (source / "tokenizer_config.json").write_text(json.dumps(settings | {"name_or_path": str(source)}))
    converted = grouped(source, 2, out=tmp_path / "converted", calibration=corpus, effort="quick")
    trained = run(converted, f"{corpus}=3,self=1", tmp_path / "trained", teacher=source)
    for folder in (converted, trained):
        assert list(folder.glob("wandb/offline-run-*/*.wandb"))
        assert not tiny.files_that_mention(tmp_path, folder)
    assert json.loads((trained / "tokenizer_config.json").read_text()) == settings
    perplexities = json.loads((converted / "uptrain.json").read_text())["stages"][0]["results"]["held_out_perplexity"]
    card = (trained / "README.md").read_text()
    assert f"{perplexities['after']:,.2f}" not in card
    assert (
        f"calibration text, this step changed perplexity by {perplexities['after'] / perplexities['before'] - 1:+.1%}"
        in card
    )


def during_a_step(monkeypatch, action):
    real = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, number: (number == 5 and action(), real(self, number))[1])


@pytest.mark.parametrize("change", [new_weights, new_tokenizer])
def test_a_model_that_changes_during_training_never_reaches_the_output(change, converted, corpus, monkeypatch):
    straight, kept = run(converted, corpus, "straight"), shutil.copytree(converted, "kept")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="while its model was in use"):
        during_a_step(patch, lambda: change(converted))
        run(converted, corpus, save_every=5)
    tiny.assert_same_weights(run(kept, corpus), straight)


def test_a_model_that_is_only_touched_during_training_is_the_same_model(converted, corpus, monkeypatch):
    during_a_step(monkeypatch, (converted / "model.safetensors").touch)
    assert run(converted, corpus).exists()


def test_a_model_that_changes_after_it_was_opened_is_not_loaded(source):
    checkpoint = open_checkpoint(locate(str(source)))
    new_weights(source)
    with pytest.raises(UserError, match="while its model was in use"):
        load_model(checkpoint, checkpoint.dtype, "cpu")


def test_harmless_changes_do_not_block_a_resume(source, converted, corpus, monkeypatch, caplog):
    straight = run(converted, corpus, "straight")
    interrupt(monkeypatch, 7, converted, corpus, save_every=3)
    Path("moved").mkdir()
    for old, new in ((source, "source"), (converted, "student"), (corpus, "a.jsonl"), ("out.partial", "new.partial")):
        shutil.move(old, f"moved/{new}")
    Path("moved/student/serving.log").write_text("Started.")
    resumed = run("moved/student", "moved/a.jsonl", "moved/new", save_every=2)
    assert "Resuming from step 6." in caplog.text
    tiny.assert_same_weights(resumed, straight)


def test_another_micro_batch_size_does_not_block_a_resume(converted, corpus, monkeypatch, caplog):
    interrupt(monkeypatch, 7, converted, corpus, save_every=3)
    run(converted, corpus, micro_batch_tokens=32, activation_checkpointing="always")
    assert "Resuming from step 6." in caplog.text


def test_data_too_large_to_read_is_known_by_samples_and_not_by_its_date(corpus, monkeypatch):
    monkeypatch.setattr("uptrain.data.identity._BYTES_READ", 2000)
    monkeypatch.setattr("uptrain.data.identity._SAMPLE_BYTES", 100)
    before = data_identity(str(corpus))
    os.utime(copy := shutil.copy(corpus, "copy.jsonl"), (0, 0))
    assert data_identity(copy) == before
    corpus.write_text(corpus.read_text()[:-10] + 'changed"}\n')
    assert data_identity(str(corpus)) != before


def zero_half(file):
    ids = np.fromfile(file, "<i4")
    ids[len(ids) // 2 :] = 0
    ids.tofile(file)


@pytest.mark.parametrize(("store", "damage"), [("part-0", zero_half), ("held-out", Path.unlink), ("part-2", zero_half)])
def test_damaged_tokens_are_written_again(store, damage, converted, corpus, monkeypatch, caplog):
    monkeypatch.setattr("uptrain.data.parts.PART_TOKENS", 256 if store == "part-2" else 2**20)
    straight = run(converted, corpus, "straight")
    interrupt(monkeypatch, 5, converted, corpus, save_every=4)
    damage(Path("out.partial/corpus/source-0", store, "tokens.bin"))
    resumed = run(converted, corpus, save_every=4)
    assert "written again" in caplog.text and "Resuming from step 4." in caplog.text
    tiny.assert_same_weights(resumed, straight)


def test_a_streams_discarded_parts_are_noted_as_seen(converted, corpus, monkeypatch):
    monkeypatch.setattr("uptrain.data.parts.PART_TOKENS", 256)
    monkeypatch.setattr("uptrain.data.tokens._PIECE_CHARACTERS", 300)  # Or each part would read the whole file.
    real, read = Corpus.batch, []
    monkeypatch.setattr(Corpus, "batch", lambda *arguments: (read.append(real(*arguments)), read[-1])[1])
    seen, hasher = Seen.by(run(converted, corpus, tokens=2560, save_every=1, drills=0)), Hasher(tiny.tokenizer())
    # The last sequence of a part runs on into the part's start, which makes a few stretches that no text has.
    hashes = np.concatenate([hasher.hashes(row.numpy()) for batch in read for row in batch.token_ids.view(-1, 32)])
    marks = np.unique(hashes[seen.are_marks(hashes)])
    assert len(marks) > 50 and seen.has(marks).mean() > 0.9


def test_the_marks_of_a_large_corpus_are_bounded_and_still_all_that_lie_below_the_bound(monkeypatch):
    tokenizer = tiny.tokenizer()
    ids, hasher = np.array(tokenizer(" ".join(tiny.sentences(300))).input_ids), Hasher(tokenizer)
    whole = Seen.in_tokens(ids, hasher)
    monkeypatch.setattr("uptrain.data.seen._MOST_MARKS", 50)
    monkeypatch.setattr("uptrain.data.seen._TOKENS_AT_ONCE", 1000)
    bounded = Seen.in_tokens(ids, hasher)
    assert bounded.marks.tolist() == whole.marks[:50].tolist() and bounded.spacing > 10 * whole.spacing
    assert bounded.are_marks(whole.marks).sum() == 50


def test_each_hint_works_offline_without_the_environment_and_beside_earlier_output(source, corpus, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for taken in ("my model-uptrained", "my model-uptrained-2-eval"):
        tiny.write_jsonl(Path(taken, "notes.jsonl"), ["keep"])
    arguments = ["convert", str(source), "--groups", "2", "--out", "my model"]
    for _ in range(2):
        assert main(arguments) == 0
        words = shlex.split(re.sub(r"--tokens \S+", "--tokens 512", capsys.readouterr().out.splitlines()[-1]))
        assert words[:3] == [sys.executable, "-m", "uptrain"]
        arguments = words[3:]
    assert main([*arguments, "--windows", "2"]) == 0
