"""Stopping, resuming, and what can go wrong in between."""

import resource
import shutil
import signal
import time

import pytest
import torch

from tests import tiny
from tests.training.runs import column, interrupt, run
from uptrain.engine import pair
from uptrain.engine.trainer import Trainer
from uptrain.errors import UserError
from uptrain.runtime.folders import working_on


def truncate(save):
    next(save.glob("*.distcp")).write_bytes(b"")


def flip_a_bit(save):
    file = next(save.glob("*.distcp"))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def lose_a_shard(save):
    next(save.glob("*.distcp")).unlink()


@pytest.mark.parametrize("damage", [None, truncate, flip_a_bit, lose_a_shard])
def test_an_interrupted_run_resumes_to_the_same_weights(damage, converted, corpus, tmp_path, monkeypatch, caplog):
    interrupt(monkeypatch, 7, converted, corpus, save_every=2)
    assert not (tmp_path / "out").exists()
    assert sorted(save.name for save in tmp_path.glob("out.partial/step-*")) == ["step-4", "step-6"]
    if damage:
        damage(tmp_path / "out.partial/step-6")
    resumed = run(converted, corpus, save_every=2)
    assert f"Resuming from step {4 if damage else 6}." in caplog.text
    tiny.assert_same_weights(resumed, run(converted, corpus, "straight"))
    assert column(resumed, "step") == list(range(11))
    assert not (tmp_path / "out.partial").exists()


def test_a_restart_continues_the_same_wandb_run(converted, corpus, monkeypatch):
    interrupt(monkeypatch, 4, converted, corpus, save_every=3)
    monkeypatch.setattr("time.time", lambda now=time.time: now() + 5)  # Its folders are named by the second.
    pieces = list(run(converted, corpus, save_every=3).glob("wandb/offline-run-*/run-*.wandb"))
    assert len(pieces) == 2 and len({piece.name for piece in pieces}) == 1


def test_a_failed_write_loses_nothing_that_was_saved(converted, corpus, tmp_path, monkeypatch, caplog):
    interrupt(monkeypatch, 4, converted, corpus, save_every=3)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(UserError, match="Step 6 could not be saved"):
            run(converted, corpus, save_every=3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    caplog.clear()
    resumed = run(converted, corpus, save_every=3)
    assert "Resuming from step 3." in caplog.text
    tiny.assert_same_weights(resumed, run(converted, corpus, "straight"))


def test_too_little_disk_for_the_saves_is_found_before_the_first_step(converted, corpus, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=400_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="Not enough disk space"):
        run(converted, corpus, save_every=3)
    assert not column(tmp_path / "out.partial", "step")


def test_a_second_run_in_the_same_folder_is_refused(converted, corpus, tmp_path):
    with working_on(tmp_path / "out"), pytest.raises(UserError, match="Another run"):
        run(converted, corpus)


def test_resuming_with_other_data_is_refused(converted, corpus, monkeypatch):
    interrupt(monkeypatch, 4, converted, corpus, save_every=3)
    corpus.write_text(corpus.read_text().replace("cat", "dog"))
    with pytest.raises(UserError, match="data was 1 file"):
        run(converted, corpus)


def test_one_bad_batch_is_skipped_and_never_reaches_the_weights(converted, corpus, monkeypatch):
    real, scales = pair.summed_loss, iter([1, 1, torch.nan, *[1] * 7])
    monkeypatch.setattr(pair, "summed_loss", lambda *arguments: real(*arguments) * next(scales))
    out = run(converted, corpus)
    assert len(column(out, "loss")) == 9 and column(out, "skipped") == [1]
    first, last = column(out, "held_out_kl")
    assert last < first


def test_a_resumed_run_keeps_its_rate_though_the_default_has_changed(converted, corpus, monkeypatch):
    straight = run(converted, corpus, "straight", learning_rate=None)
    interrupt(monkeypatch, 7, converted, corpus, save_every=3, learning_rate=None)
    monkeypatch.setattr("uptrain.engine.optimizer._RATE_FOR_A_SMALL_BATCH", 1e-3)
    tiny.assert_same_weights(run(converted, corpus, learning_rate=None), straight)


def test_resuming_with_other_settings_is_refused_and_loses_nothing(converted, corpus, tmp_path, monkeypatch):
    interrupt(monkeypatch, 4, converted, corpus, save_every=3)
    with pytest.raises(UserError, match="seed was 0, now 1"):
        run(converted, corpus, seed=1)
    assert (tmp_path / "out.partial/step-3").exists()


def test_a_finished_run_is_neither_repeated_nor_overwritten(converted, corpus):
    weights = run(converted, corpus) / "model.safetensors"
    written = weights.stat().st_mtime_ns
    run(converted, corpus)
    with pytest.raises(UserError, match="already exists"):
        run(converted, corpus, seed=1)
    assert weights.stat().st_mtime_ns == written


def test_a_diverging_run_writes_no_checkpoint(converted, corpus, tmp_path):
    with pytest.raises(UserError, match="not finite"):
        run(converted, corpus, learning_rate=1e30)
    assert not (tmp_path / "out").exists()


def test_ctrl_c_saves_the_step_under_way(converted, corpus, tmp_path, monkeypatch):
    real = Trainer.step

    def step(self, number):
        if number == 2:
            signal.raise_signal(signal.SIGINT)
        return real(self, number)

    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(KeyboardInterrupt):
        run(converted, corpus)
    assert [save.name for save in tmp_path.glob("out.partial/step-*")] == ["step-3"]
