"""What every target has to do. A new one needs only an entry in SHAPES to be held to it."""

import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests import launches, tiny
from tests.conversions import divergence, fit_briefly, shaped
from tests.training.runs import column, run
from uptrain.checkpoint.loading import load_model
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.reader import open_checkpoint
from uptrain.checkpoint.sizing import Size
from uptrain.convert.fit.effort import Plan
from uptrain.evaluation import evaluate
from uptrain.serving.decoding import Decoder
from uptrain.settings import ConvertSettings, EvalSettings
from uptrain.targets import TARGETS
from uptrain.targets.grouped import Grouped
from uptrain.targets.latent import Latent
from uptrain.targets.windowed import Windowed

# Options that drop nothing from a tiny model, and options that about halve its cache.
SHAPES = {
    Grouped: ({"groups": 4, "widen": 2}, {"groups": 2, "widen": 2}),
    Latent: ({"latent": 32, "rope_dim": 32}, {"latent": 24, "rope_dim": 8}),
    Windowed: ({"window": 64, "context": 64}, {"window": 16, "groups": 2, "widen": 2}),
}
BRIEF = Plan(window=48, held_out=2, calibration=9, steps=2)


@pytest.fixture(params=TARGETS, ids=lambda kind: kind.__name__)
def kind(request, monkeypatch):
    fit_briefly(monkeypatch, BRIEF)
    return request.param


@pytest.fixture
def source(tmp_path):
    return tiny.save(tiny.model(attention_bias=False, tie_word_embeddings=True), tmp_path / "source")


@pytest.fixture
def halved(kind, source, corpus):
    return shaped(source, "halved", calibration=corpus, **SHAPES[kind][1])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rope", [{}, *tiny.SCALED_ROPE.values()], ids=["plain", *tiny.SCALED_ROPE])
def test_with_nothing_dropped_the_logits_are_the_sources(kind, rope, seed, corpus, tmp_path):
    model = tiny.model(seed=seed, attention_bias=False, rope_parameters={"rope_theta": 500.0} | rope)
    out = shaped(tiny.save(model, tmp_path / "source"), "out", calibration=corpus, seed=seed, **SHAPES[kind][0])
    for length in (24, 48):  # On each side of where `longrope` changes its frequencies.
        torch.testing.assert_close(tiny.logits(out, length), tiny.logits(model, length), atol=2e-3, rtol=0)
    warns = "frequencies change past 32 tokens" in (out / "README.md").read_text()
    assert warns == (rope.get("rope_type") == "longrope")


def test_the_real_cache_and_weights_are_those_planned(kind, source, halved):
    before = Size.of(tiny.config_of(source))
    planned = kind.requested(ConvertSettings(model=source, method="fit", **SHAPES[kind][1]), before).resized(before)
    model, found = tiny.load(halved), Size.of(tiny.config_of(halved))
    with torch.no_grad():
        layers = model(torch.ones(1, 40, dtype=torch.long), use_cache=True).past_key_values.layers
    # Between steps transformers holds a token less than a window, since the next token is one of them.
    held = [
        (each.keys[:, :, 0].numel() + each.values[:, :, 0].numel(), each.keys.shape[2] + each.is_sliding)
        for each in layers
    ]
    assert sum(values * tokens for values, tokens in held) == planned.cached_values(40) <= before.cached_values(40) // 2
    assert sum(weight.numel() for weight in model.parameters() if weight.dim() == 2) == planned.parameters
    assert Counter(found.windows) == Counter(planned.windows) and replace(found, windows=planned.windows) == planned


def test_the_fit_beats_pooling(halved, source):
    ids = torch.tensor(tiny.tokenizer()(" ".join(tiny.sentences(20, seed=9))).input_ids[:192]).view(4, 48)
    pooled = shaped(source, "pooled", groups=2)
    assert divergence(halved, source, input_ids=ids) < divergence(pooled, source, input_ids=ids) / 2


WITHOUT_UPTRAIN = """
import sys, torch, transformers
sys.modules["uptrain"] = None
ids = transformers.AutoTokenizer.from_pretrained("halved")("a cat", return_tensors="pt")
torch.save(transformers.AutoModelForCausalLM.from_pretrained("halved").generate(**ids, max_new_tokens=8), "ids.pt")
"""


def test_the_output_runs_in_a_process_without_uptrain(halved):
    launches.finish(launches.start("-c", WITHOUT_UPTRAIN))
    ids = tiny.tokenizer()("a cat", return_tensors="pt")
    assert torch.equal(torch.load("ids.pt"), tiny.load(halved).generate(**ids, max_new_tokens=8, use_cache=False))


def test_a_killed_conversion_resumes_to_the_same_weights(kind, source, corpus, halved, tmp_path):
    flags = [part for key, value in SHAPES[kind][1].items() for part in (f"--{key.replace('_', '-')}", str(value))]
    program = launches.KILLED_AT_A_SAVE.format(plan=BRIEF, name="closed-form-1")
    arguments = ["convert", source, *flags, "--calibration", corpus, "--out", "out"]
    assert subprocess.run([sys.executable, "-c", program, *arguments]).returncode == -signal.SIGKILL
    assert list(tmp_path.glob("out.partial/*/closed-form-0"))
    tiny.assert_same_weights(shaped(source, "out", calibration=corpus, **SHAPES[kind][1]), halved)


@pytest.mark.parametrize("weights", ["all", "blocks", "attention", "lora", "adapters"])
def test_training_lowers_the_divergence_and_stores_what_it_measured(weights, halved, source, corpus, monkeypatch):
    monkeypatch.setattr("uptrain.engine.precision.has_fast_bfloat16", lambda _: False)
    trained = run(halved, corpus, weights=weights, learning_rate=None if weights == "adapters" else 2e-4)
    before, after = column(trained, "held_out_kl")
    assert after < before and tiny.weights(trained).keys() == tiny.weights(halved).keys()
    assert column(run(trained, corpus, "again", tokens=128), "held_out_kl")[0] == pytest.approx(after, rel=1e-4)
    ids = torch.tensor(tiny.tokenizer()(" ".join(tiny.sentences(20, seed=9))).input_ids[:192]).view(6, 32)
    assert divergence(trained, source, input_ids=ids) < divergence(halved, source, input_ids=ids)


def test_eval_measures_the_real_cache_and_the_models_own_answers(halved, source, corpus):
    tasks = {"tasks": "kl,recall", "text": corpus, "windows": 2, "limit": 3, "recall_lengths": 64}
    before, after = evaluate(EvalSettings(models=[source, halved], out="eval", **tasks)).models
    assert after.kv_bytes_per_token == before.kv_bytes_per_token // 2 and 0 < after.scores["kl"].value < 1
    ids = torch.randint(1, tiny.VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))
    padded = {"attention_mask": (torch.arange(9) >= torch.tensor([[0], [4]])).long(), "max_new_tokens": 6}
    ours = load_model(open_checkpoint(locate(str(halved))), torch.float32, torch.device("cpu"))
    assert torch.equal(ours.generate(ids, **padded), tiny.load(halved).generate(ids, **padded))
    continued = ours(ids[:, 5:], cache=ours(ids[:, :5]).past_key_values).logits
    torch.testing.assert_close(continued, tiny.load(halved)(ids).logits[:, 5:], atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_benchmark_decodes_the_models_own_logits(halved):
    model, ids = tiny.load(halved), torch.randint(tiny.VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
    decoder = Decoder(model, ids[:, :10], context=12, steps=2)
    stepped = torch.stack([decoder.step(ids[:, place, None]) for place in (10, 11)], dim=1)
    torch.testing.assert_close(stepped, tiny.load(halved)(ids).logits[:, 10:], atol=1e-4, rtol=0)
    assert decoder.cache_bytes == 4 * 2 * Size.of(tiny.config_of(halved)).cached_values(12)
