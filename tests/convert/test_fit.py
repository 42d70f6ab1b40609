import re
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests import launches, tiny
from tests.conversions import divergence, fit_briefly, grouped
from uptrain.checkpoint.manifest import read_manifest
from uptrain.convert.fit.effort import PLANS, Plan, plan_for
from uptrain.convert.fit.job import METHOD
from uptrain.errors import UserError
from uptrain.evaluation import evaluate
from uptrain.settings import EvalSettings, TrainSettings
from uptrain.training import train

SMALL = Plan(window=48, held_out=2, calibration=6, steps=18)
CLOSED_FORM = replace(SMALL, steps=1)


@pytest.fixture
def fit(corpus, tmp_path, monkeypatch):
    def run(source, groups, plan=SMALL, out="out", **options):
        fit_briefly(monkeypatch, plan)
        return grouped(source, groups, tmp_path / out, **{"calibration": corpus} | options)

    return run


def results_of(folder):
    return read_manifest(folder).stages[-1].results


def assert_lossless(folder, source):
    torch.testing.assert_close(tiny.logits(folder), tiny.logits(source), atol=2e-3, rtol=0)


@pytest.mark.parametrize("widen", [1, 2, 4])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_as_many_groups_as_heads_is_lossless(family, widen, fit, tmp_path):
    source = tiny.save(tiny.model(family), tmp_path / "source")
    out = fit(source, tiny.HEADS, CLOSED_FORM, widen=widen)
    assert_lossless(out, source)
    assert tiny.config_of(out)["num_key_value_heads"] == tiny.HEADS // widen


@pytest.mark.parametrize("rope", tiny.SCALED_ROPE)
def test_widening_a_grouped_source_with_scaled_rope_is_lossless(rope, fit, tmp_path):
    parameters = {"rope_theta": 500.0} | tiny.SCALED_ROPE[rope]
    model = tiny.model(num_key_value_heads=2, attention_bias=False, rope_parameters=parameters)
    assert_lossless(fit(tiny.save(model, tmp_path / "source"), 2, CLOSED_FORM, widen=2), model)


def disguise_copies(model, family, pairs, generator):
    """Make each pair's second KV head a copy of its first, changed in every way that Q and O can undo."""
    rotating = tiny.HEAD_DIM // 2 if family == "phi" else tiny.HEAD_DIM
    for layer in model.model.layers:
        for original, copy in pairs:
            for_values, for_keys = torch.randn(2, tiny.HEAD_DIM, tiny.HEAD_DIM, generator=generator) / 2
            for_keys[:rotating], for_keys[:, :rotating] = 0, 0
            for n in range(rotating // 2):
                a, b = (2 * n, 2 * n + 1) if family == "cohere" else (n, n + rotating // 2)
                real, imaginary = torch.randn(2, generator=generator)
                for_keys[a, a], for_keys[a, b], for_keys[b, a], for_keys[b, b] = real, -imaginary, imaginary, real
            for linear, change in ((layer.self_attn.k_proj, for_keys), (layer.self_attn.v_proj, for_values)):
                for weight in linear.parameters():
                    heads = weight.data.unflatten(0, (-1, tiny.HEAD_DIM))
                    heads[copy] = change @ heads[original]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("family", "heads"), [("llama", 8), ("qwen2", 16), ("phi", 8), ("cohere", 8)])
def test_rotated_and_rescaled_copies_merge_without_loss_wherever_they_sit(family, heads, seed, fit, tmp_path):
    generator = torch.Generator().manual_seed(seed)
    shape = {"num_attention_heads": heads, "num_key_value_heads": 8, "hidden_size": heads * tiny.HEAD_DIM}
    model, pairs = tiny.model(family, seed, **shape), torch.randperm(8, generator=generator).view(4, 2).tolist()
    disguise_copies(model, family, pairs, generator)
    out = fit(tiny.save(model, tmp_path / "source"), 4, CLOSED_FORM)
    assert_lossless(out, model)
    assert results_of(out)["layers"][0]["groups"] == sorted(map(sorted, pairs))


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_the_closed_form_the_steps_and_widening_each_help(family, fit, tmp_path):
    source = tiny.save(tiny.model(family), tmp_path / "source", bos=family == "llama")
    closed, refined = fit(source, 2, CLOSED_FORM, "closed"), fit(source, 2, replace(SMALL, steps=60))
    ids = torch.tensor(tiny.tokenizer()(" ".join(tiny.sentences(20, seed=9))).input_ids[:192]).view(4, 48)
    found = [divergence(each, source, input_ids=ids) for each in (refined, closed, grouped(source, 2))]
    assert found == sorted(found) and results_of(refined)["kept"] == "refined"
    widened = results_of(fit(source, 2, CLOSED_FORM, "widened", widen=2))
    assert widened["held_out_kl"]["closed form"] < results_of(closed)["held_out_kl"]["closed form"]


def test_steps_that_do_harm_are_not_kept(source, fit, monkeypatch):
    monkeypatch.setattr("uptrain.convert.fit.job.METHOD", replace(METHOD, learning_rate=30.0))
    out = fit(source, 2)
    kl = results_of(out)["held_out_kl"]
    assert results_of(out)["kept"] == "closed form" and kl["refined"] > 2 * kl["closed form"]
    assert divergence(out, source) < divergence(grouped(source, 2), source)


def test_a_closed_form_that_is_kept_has_all_of_its_first_tokens_counted(source, fit, monkeypatch, caplog):
    monkeypatch.setattr("uptrain.convert.fit.job.METHOD", replace(METHOD, learning_rate=30.0))
    for name, value in (("_SINK_SIZE_OVER_USUAL", 0), ("_SHAKY", 0.02), ("_LOST", 0.02), ("_TRIED_AT_THE_START", 4)):
        monkeypatch.setattr(f"uptrain.engine.first_tokens.{name}", value)
    results = results_of(fit(source, 2))
    assert results["kept"] == "closed form" and results["lost_first_tokens"]["after"] > 4
    assert "don't become the attention sink" in caplog.text


def test_steps_that_diverge_leave_the_closed_form(source, fit, monkeypatch):
    monkeypatch.setattr("uptrain.convert.fit.job.METHOD", replace(METHOD, learning_rate=1e30))
    out = fit(source, 2)
    assert list(results_of(out)["held_out_kl"]) == ["closed form"] and tiny.logits(out).isfinite().all()


def test_another_models_unfinished_fit_is_left_alone(source, fit, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("uptrain.convert.fit.job.Trainer", None)
        fit(source, 2)
    with pytest.raises(UserError, match="unfinished fit of another model"):
        fit(tiny.save(tiny.model(seed=1), tmp_path / "other"), 2)
    assert list(tmp_path.glob("out.partial/*/closed-form-1"))


def test_only_a_large_model_on_a_cpu_gets_a_smaller_default():
    assert plan_for("default", 10**8, "cpu") == plan_for("default", 10**10, "cuda") == PLANS["default"]
    assert plan_for("default", 10**10, "cpu").windows < PLANS["default"].windows


def test_results_follow_the_seed(source, fit):
    first, again, other = (fit(source, 2, out=f"out{n}", calibration="self", seed=s) for n, s in enumerate([1, 1, 2]))
    tiny.assert_same_weights(first, again)
    assert not torch.equal(tiny.logits(first), tiny.logits(other))


def test_a_model_too_large_to_hold_gives_the_same_weights(source, fit, monkeypatch):
    held = fit(source, 2, out="held", calibration="self")
    monkeypatch.setattr("uptrain.checkpoint.blockwise._RESIDENT_BYTES_ON_CPU", 0)
    tiny.assert_same_weights(fit(source, 2, calibration="self"), held)


@pytest.mark.parametrize(("name", "step"), [("statistics-0", None), ("closed-form-0", None), (16, 8), (18, 16)])
def test_a_killed_conversion_resumes_to_the_same_weights(name, step, source, corpus, fit, tmp_path, caplog):
    program = launches.KILLED_AT_A_SAVE.format(plan=SMALL, name=name)
    arguments = ["convert", source, "--groups", "2", "--calibration", corpus, "--out", "out"]
    assert subprocess.run([sys.executable, "-c", program, *arguments]).returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    resumed = fit(source, 2)
    assert re.findall(r"Resuming from step (\d+)", caplog.text) == [str(step)] * bool(step)
    tiny.assert_same_weights(resumed, fit(source, 2, out="straight"))


@pytest.mark.parametrize("config", ["ddp", "fsdp"])
def test_two_processes_give_the_fit_of_one(config, source, corpus, fit, tmp_path):
    plan = replace(SMALL, steps=9, windows_per_step=2)
    (tmp_path / "convert.py").write_text(launches.KILLED_AT_A_SAVE.format(plan=plan, name=None))
    arguments = ["convert", source, "--groups", "2", "--calibration", corpus, "--out", "two"]
    output = launches.finish(launches.launch(launches.two(config), *arguments, program=["convert.py"]))
    alone, shared = fit(source, 2, plan, "one"), tmp_path / "two"
    assert output.count("Wrote two") == 1 and f"on 2 cpu processes with {config.upper()}" in output
    assert results_of(shared)["kept"] == "refined"
    assert results_of(shared)["held_out_kl"] == pytest.approx(results_of(alone)["held_out_kl"], rel=1e-3)
    assert divergence(shared, alone) < 1e-3 * divergence(alone, source)


def test_a_widened_model_trains_and_evaluates_with_the_cache_of_its_groups(source, corpus, fit):
    trained = train(TrainSettings(model=fit(source, 2, widen=2), data=corpus, tokens=512, out="trained")).out
    results = evaluate(EvalSettings(models=[source, trained], tasks="perplexity", text=corpus, out="eval"))
    assert [model.kv_bytes_per_token for model in results.models] == [512, 256]


def test_a_short_text_is_repeated_with_a_warning(source, fit, tmp_path, caplog):
    (tmp_path / "short.txt").write_text(" ".join(tiny.sentences(3)))
    assert tiny.logits(fit(source, 2, calibration="short.txt")).isfinite().all()
    assert "so it is repeated" in caplog.text


def test_damaged_weights_are_refused(fit, tmp_path):
    model = tiny.model()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(UserError, match="non-finite"):
        fit(tiny.save(model, tmp_path / "source"), 2)
    assert not (tmp_path / "out").exists()
