import json
import random
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests import tiny
from tests.conversions import grouped
from tests.training.runs import column, run
from uptrain.engine.optimizer import usual_learning_rate
from uptrain.engine.schedule import Schedule
from uptrain.errors import UserError
from uptrain.report.metrics import read_metrics
from uptrain.settings import TrainSettings


@pytest.mark.parametrize(("loss", "measure"), [("distill", "held_out_kl"), ("ce", "held_out_loss")])
@pytest.mark.parametrize("family", ["qwen2", "gpt_neox"])
def test_training_lowers_the_held_out_loss(family, loss, measure, corpus, tmp_path):
    source = tiny.save(tiny.model(family), tmp_path / "source")
    first, *_, last = read_metrics(run(grouped(source, 1), corpus, loss=loss))
    assert last[measure] < 0.9 * first[measure]
    assert last["tokens"] == 1280


@pytest.mark.parametrize(
    ("options", "part"), [({}, "model.layers."), ({"loss": "ce"}, ""), ({"weights": "attention"}, ".self_attn.")]
)
def test_only_the_chosen_weights_change(options, part, converted, corpus):
    before, after = tiny.weights(converted), tiny.weights(run(converted, corpus, **options))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if part in name}


def test_the_default_rate_follows_the_size_of_the_weights_and_up_to_a_limit_the_batch():
    model = tiny.model().requires_grad_(False)
    small, medium, large, huge = (usual_learning_rate(model, batch) for batch in (512, 2048, 2**16, 2**22))
    assert 2 * small == pytest.approx(medium, rel=0.05) and medium < large == huge
    for weight in model.parameters():
        weight *= 10
    assert usual_learning_rate(model, 512) == pytest.approx(10 * small)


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
    converted = grouped(source, 2)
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


@pytest.mark.parametrize(
    "option", [{"micro_batch_tokens": 32}, {"activation_checkpointing": "always"}, {"compile": True}], ids=str
)
def test_options_for_speed_and_memory_do_not_change_the_losses(option, converted, corpus, monkeypatch):
    # The graphs are captured as usual, but run without a C++ compiler.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        plain, changed = run(converted, corpus, "plain"), run(converted, corpus, "changed", **option)
    assert column(changed, "loss") == pytest.approx(column(plain, "loss"), rel=5e-3)


def test_blocks_are_recomputed_by_default_only_when_memory_is_short(converted, corpus, monkeypatch, caplog):
    run(converted, corpus, "roomy", tokens=128)
    assert "activation checkpointing" not in caplog.text
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=500_000))
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (-(2**40), 0))
    run(converted, corpus, "short", tokens=128)
    assert "with activation checkpointing" in caplog.text


def test_lora_is_merged_into_a_stock_checkpoint_that_scores_as_it_did_in_training(source, converted, corpus):
    out = run(converted, corpus, weights="lora", lora_rank=2)
    before, after = tiny.weights(converted), tiny.weights(out)
    ranks = {
        name.split(".")[-2]: torch.linalg.matrix_rank(after[name] - before[name], rtol=1e-3).item()
        for name in before
        if before[name].dim() == 2
    }
    assert min(ranks.pop("k_proj"), ranks.pop("v_proj")) > 2
    assert (ranks.pop("embed_tokens"), ranks.pop("lm_head")) == (0, 0)
    assert set(ranks.values()) == {2}
    first, last = column(out, "held_out_kl")
    assert last < 0.9 * first
    assert column(run(out, corpus, "again", tokens=128), "held_out_kl")[0] == pytest.approx(last, rel=5e-3)


def test_target_kl_stops_the_run_as_soon_as_it_is_met(converted, corpus, monkeypatch):
    monkeypatch.setattr("uptrain.engine.schedule._FEWEST_TOKENS_UNVALIDATED", 256)
    divergences = column(run(converted, corpus, "whole"), "held_out_kl")
    assert column(run(converted, corpus, "early", target_kl=divergences[2]), "tokens")[-1] == 512
    tiny.assert_same_weights(run(converted, corpus, "at once", target_kl=2 * divergences[0]), converted)


def test_each_step_is_measured_and_the_kernel_is_named(converted, corpus, caplog):
    _, *steps = read_metrics(run(converted, corpus))
    assert all(step[name] > 0 for step in steps for name in ("gradient_norm", "tokens_per_second", "mfu"))
    assert "Attention runs on" in caplog.text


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


@pytest.mark.parametrize("seed", range(20))
def test_processes_get_equally_many_micro_batches_and_cover_the_step_once(seed):
    sequences, processes, size = (random.Random(f"{seed}{n}").randint(1, 12) for n in range(3))
    schedule = Schedule(seq_len=8, sequences_per_step=sequences, steps=9)
    shares = [schedule.micro_batches(3, rank, processes, 8 * size) for rank in range(processes)]
    assert len(set(map(len, shares))) == 1
    assert max(len(batch) for share in shares for batch in share) <= size
    assert sorted(n for share in shares for batch in share for n in batch) == list(schedule.sequences(3))
