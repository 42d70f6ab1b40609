import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests import tiny
from uptrain.convert import convert
from uptrain.errors import UserError
from uptrain.settings import ConvertSettings, TrainSettings
from uptrain.training import train
from uptrain.training.metrics import read_metrics
from uptrain.training.schedule import Schedule, usual_learning_rate
from uptrain.training.trainer import Trainer


def run(model, data, out="out", **options):
    options = {"tokens": 1280, "seq_len": 32, "batch_tokens": 128, "learning_rate": 3e-3} | options
    return train(TrainSettings(model=model, data=data, out=out, **options)).out


def interrupt(monkeypatch, at, *arguments, **options):
    real = Trainer.step

    def step(self, number):
        if number == at:
            raise KeyboardInterrupt
        return real(self, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", step)
        run(*arguments, **options)


@pytest.mark.parametrize(("loss", "measure"), [("distill", "held_out_kl"), ("ce", "held_out_loss")])
@pytest.mark.parametrize("family", ["qwen2", "gpt_neox"])
def test_training_lowers_the_held_out_loss(family, loss, measure, corpus, tmp_path):
    source = tiny.save(tiny.model(family), tmp_path / "source")
    first, *_, last = read_metrics(run(convert(ConvertSettings(model=source, groups=1)).out, corpus, loss=loss))
    assert last[measure] < 0.9 * first[measure]
    assert last["tokens"] == 1280


@pytest.mark.parametrize(
    ("options", "part"), [({}, "model.layers."), ({"loss": "ce"}, ""), ({"weights": "attention"}, ".self_attn.")]
)
def test_only_the_chosen_weights_change(options, part, converted, corpus):
    before, after = tiny.weights(converted), tiny.weights(run(converted, corpus, **options))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if part in name}


def test_the_default_rate_is_lower_for_a_close_model_unless_batches_are_large():
    far, close, close_in_large_batches = (
        usual_learning_rate(tiny.model(), batch, divergence)
        for batch, divergence in [(512, 5), (512, 0.5), (8192, 0.5)]
    )
    assert far == close_in_large_batches == pytest.approx(4 * close, rel=0.05)


def test_a_resumed_run_finds_the_same_default_rate(converted, corpus, monkeypatch):
    interrupt(monkeypatch, 7, converted, corpus, save_every=3, learning_rate=None)
    resumed, straight = (run(converted, corpus, out, learning_rate=None) for out in ("out", "straight"))
    tiny.assert_same_weights(resumed, straight)


def test_self_needs_no_data(converted):
    first, *_, last = read_metrics(run(converted, "self"))
    assert last["held_out_kl"] < first["held_out_kl"]


@pytest.mark.parametrize("stored_twice", [False, True])
def test_the_output_keeps_config_side_files_dtype_and_tied_embeddings(stored_twice, corpus, tmp_path):
    source = tiny.save(tiny.model(tie_word_embeddings=True).bfloat16(), tmp_path / "source")
    if stored_twice:
        stored = tiny.weights(source)
        save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}, "both", {"format": "pt"})
        shutil.move("both", source / "model.safetensors")
    converted = convert(ConvertSettings(model=source, groups=2)).out
    out = run(converted, corpus, loss="ce")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (out / name).read_bytes() == (converted / name).read_bytes()
    assert {name: w.dtype for name, w in tiny.weights(out).items()} == dict.fromkeys(
        tiny.weights(source), torch.bfloat16
    )
    trained = tiny.load(out)
    assert trained.lm_head.weight is trained.model.embed_tokens.weight
    assert not torch.equal(trained.lm_head.weight, tiny.load(converted).lm_head.weight)
    stages = json.loads((out / "uptrain.json").read_text())["stages"]
    assert [stage["command"] for stage in stages] == ["convert", "train"]


def test_accumulation_does_not_change_the_losses(converted, corpus):
    whole, parts = run(converted, corpus, "whole"), run(converted, corpus, "parts", micro_batch_tokens=32)
    losses = [[metrics["loss"] for metrics in read_metrics(out)[1:]] for out in (whole, parts)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("damaged", [False, True])
def test_an_interrupted_run_resumes_to_the_same_weights(damaged, converted, corpus, tmp_path, monkeypatch, caplog):
    interrupt(monkeypatch, 7, converted, corpus, save_every=3)
    assert not (tmp_path / "out").exists()
    if damaged:
        next((tmp_path / "out.partial/step-6").glob("*.distcp")).write_bytes(b"")
    resumed = run(converted, corpus, save_every=3)
    assert f"Resuming from step {3 if damaged else 6}." in caplog.text
    tiny.assert_same_weights(resumed, run(converted, corpus, "straight"))
    assert [metrics["step"] for metrics in read_metrics(resumed)] == list(range(11))
    assert not (tmp_path / "out.partial").exists()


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


def test_a_moved_source_is_named_with_teacher(source, converted, corpus, tmp_path):
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="--teacher"):
        run(converted, corpus)
    assert (run(converted, corpus, teacher=moved) / "config.json").exists()


def test_a_family_that_needs_a_host_is_converted_first(corpus, tmp_path):
    with pytest.raises(UserError, match="uptrain convert"):
        run(tiny.save(tiny.model("gpt_neox"), tmp_path / "source"), corpus, loss="ce")


def test_empty_data_is_refused_before_any_work(converted, tmp_path):
    (tmp_path / "empty.txt").touch()
    with pytest.raises(UserError, match="is empty"):
        run(converted, "empty.txt")
    assert not list(tmp_path.glob("out*"))


def test_repeating_the_data_is_announced(converted, tmp_path, caplog):
    run(converted, tiny.write_jsonl(tmp_path / "few.jsonl", [{"text": text} for text in tiny.sentences(9)]))
    assert "the budget repeats them" in caplog.text


@pytest.mark.parametrize(
    ("budget", "tokens"),
    [
        ({"tokens": "500M"}, 500e6),
        ({"tokens": "2e9"}, 2e9),
        ({"pretrain_tokens": "2T"}, 100e9),
        ({"pretrain_tokens": "300B", "fraction": "1%"}, 3e9),
    ],
)
def test_the_schedule_spends_the_budget_and_no_more(budget, tokens):
    schedule = Schedule.of(TrainSettings(model="m", out="o", **budget), context=4096)
    assert tokens - schedule.batch_tokens < schedule.tokens <= tokens
    rates = [schedule.share_of_peak(step) for step in range(schedule.steps)]
    assert max(rates) == 1 and 0 < rates[-1] < 0.01 * max(rates)
