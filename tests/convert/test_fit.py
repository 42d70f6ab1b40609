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
from uptrain.convert.fit.refit import refit_output
from uptrain.errors import UserError
from uptrain.evaluation import evaluate
from uptrain.settings import EvalSettings, TrainSettings
from uptrain.training import train

# Held-out text has no drills, so they would hide what a pass gains on so few tokens.
SMALL = Plan(
    window=48,
    held_out=2,
    analysis=4,
    refit=12,
    curvature=2,
    block_steps=12,
    model_steps=12,
    first_block_steps=12,
    drills=False,
)
CLOSED_FORM = replace(SMALL, refit=0, block_steps=0, model_steps=0, first_block_steps=0)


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
    out = fit(source, tiny.HEADS, replace(SMALL, block_steps=2, model_steps=2, first_block_steps=2), widen=widen)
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
def test_each_pass_and_widening_help(family, fit, tmp_path):
    source = tiny.save(tiny.model(family), tmp_path / "source", bos=family == "llama")
    pooled = grouped(source, 2)
    assert divergence(fit(source, 2, CLOSED_FORM, "closed"), source) < divergence(pooled, source)
    closed, refined = results_of(tmp_path / "closed"), results_of(fit(source, 2))
    assert refined["held_out_kl"]["model"] < refined["held_out_kl"]["blocks"] < closed["held_out_kl"]["blocks"]
    assert any(layer["errors"]["refitted"] < layer["errors"]["closed form"] for layer in refined["layers"])
    widened = results_of(fit(source, 2, CLOSED_FORM, "widened", widen=2))
    assert widened["held_out_kl"]["blocks"] < closed["held_out_kl"]["blocks"]


def test_steps_that_do_harm_are_not_kept(source, fit, monkeypatch):
    monkeypatch.setattr("uptrain.convert.fit.block_pass._STEP_SIZES", [1e3] * 4)
    monkeypatch.setattr("uptrain.convert.fit.model_pass._STEP_SIZE", 1e3)
    monkeypatch.setattr(
        "uptrain.convert.fit.job.refit_output", lambda block, *_: [matrix * torch.nan for matrix in block.matrices()]
    )
    out = fit(source, 2)
    assert results_of(out)["kept"] == "blocks"
    assert [layer["kept"] for layer in results_of(out)["layers"]] == ["closed form"] * tiny.LAYERS
    assert divergence(out, source) < divergence(grouped(source, 2), source)


def test_a_stray_huge_activation_does_not_spoil_the_refit(source, fit, monkeypatch):
    def with_a_stray_sink(block, inputs, *rest):
        inputs = inputs.clone()
        inputs[:, 1] *= 1000
        return refit_output(block, inputs, *rest)

    monkeypatch.setattr("uptrain.convert.fit.job.refit_output", with_a_stray_sink)
    layers = results_of(fit(source, 2, replace(CLOSED_FORM, refit=12)))["layers"]
    assert [layer["kept"] for layer in layers] == ["refitted"] * tiny.LAYERS


def test_the_first_block_learns_openings_better_from_its_own_batches(source, fit):
    openings = torch.randint(tiny.VOCABULARY, (500, 3), generator=torch.Generator().manual_seed(0))
    own, usual = (fit(source, 2, replace(SMALL, first_block_steps=steps), f"out{steps}") for steps in (12, 0))
    wanted, *found = (
        tiny.load(each)(openings, output_hidden_states=True).hidden_states[1] for each in (source, own, usual)
    )
    assert (found[0] - wanted).norm() < (found[1] - wanted).norm()


def test_the_model_pass_leaves_the_first_block_alone(source, fit, monkeypatch):
    moved = tiny.weights(fit(source, 2, out="moved"))
    monkeypatch.setattr("uptrain.convert.fit.model_pass._STEP_SIZE", 0)
    changed = [name for name, still in tiny.weights(fit(source, 2)).items() if not torch.equal(still, moved[name])]
    assert {name.split(".")[2] for name in changed} == {"1"}


def test_only_a_large_model_on_a_cpu_gets_a_smaller_default():
    assert plan_for("default", 10**8, "cpu") == plan_for("default", 10**10, "cuda") == PLANS["default"]
    assert PLANS["quick"].batches < plan_for("default", 10**10, "cpu").batches < PLANS["default"].batches


def test_results_follow_the_seed(source, fit):
    first, again, other = (fit(source, 2, out=f"out{n}", calibration="self", seed=s) for n, s in enumerate([1, 1, 2]))
    tiny.assert_same_weights(first, again)
    assert not torch.equal(tiny.logits(first), tiny.logits(other))


def test_a_model_too_large_to_hold_gives_the_same_weights(source, fit, monkeypatch):
    held = fit(source, 2, out="held", calibration="self")
    monkeypatch.setattr("uptrain.checkpoint.blockwise._RESIDENT_BYTES_ON_CPU", 0)
    tiny.assert_same_weights(fit(source, 2, calibration="self"), held)


@pytest.mark.parametrize(("name", "reused"), [("closed-form-0", 0), ("blocks-1", 1), ("model-1", 2)])
def test_a_killed_conversion_resumes_to_the_same_weights(name, reused, source, corpus, fit, tmp_path, caplog):
    program = launches.KILLED_AT_A_SAVE.format(plan=SMALL, name=name)
    arguments = ["convert", source, "--groups", "2", "--calibration", corpus, "--out", "out"]
    assert subprocess.run([sys.executable, "-c", program, *arguments]).returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    resumed = fit(source, 2)
    assert caplog.text.count("fitted by an earlier run") == reused
    tiny.assert_same_weights(resumed, fit(source, 2, out="straight"))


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
