"""What every family has to do. A new one needs only an entry in tiny.VARIANTS to be held to it."""

import pytest
import torch

from tests import launches, tiny
from tests.conversions import divergence, fit_briefly, grouped
from tests.training.runs import column, run
from uptrain.convert.fit.effort import Plan
from uptrain.errors import UserError
from uptrain.evaluation.cache_size import kv_values_per_token
from uptrain.families import FAMILIES, HOSTS
from uptrain.families.modelling import MODELLING_FILES

VARIANTS = [*tiny.FAMILIES, *tiny.VARIANTS]
CANNOT_WIDEN = {"olmo2", "olmoe", "phi3", "qwen3", "stablelm"} | {
    v for v in VARIANTS if v.endswith(("-norms", "-clipped"))
}
BRIEF = Plan(window=64, held_out=2, calibration=6, steps=3)


@pytest.fixture(params=VARIANTS)
def variant(request):
    return request.param


@pytest.fixture
def source(variant, tmp_path, monkeypatch):
    fit_briefly(monkeypatch, BRIEF)
    return tiny.save(tiny.model(variant), tmp_path / "source")


def loss_on_new_text(folder, source):
    ids = torch.tensor(tiny.tokenizer()(" ".join(tiny.sentences(20, seed=9))).input_ids[:192]).view(6, 32)
    return divergence(folder, source, input_ids=ids)


def test_every_family_is_here():
    tested = {variant.partition("-")[0] for variant in VARIANTS} | {"t5"}  # That one is in test_t5.py.
    assert tested == (FAMILIES | HOSTS).keys() - MODELLING_FILES.keys()


def test_as_many_groups_as_heads_changes_no_logit(variant, source, corpus):
    outputs = [grouped(source, tiny.HEADS, "pooled")]
    if variant in CANNOT_WIDEN:
        with pytest.raises(UserError, match=r"--widen .*(rules out|hidden size)"):
            grouped(source, tiny.HEADS, "wide", calibration=corpus, widen=2)
    outputs.append(grouped(source, tiny.HEADS, "fitted", calibration=corpus, widen=1 if variant in CANNOT_WIDEN else 2))
    for out in outputs:
        torch.testing.assert_close(tiny.logits(out), tiny.logits(source), atol=2e-3, rtol=0)


def test_half_the_groups_halve_the_cache_and_generate_as_without_one(variant, source, corpus):
    pooled, fitted = grouped(source, 2, "pooled"), grouped(source, 2, "fitted", calibration=corpus)
    assert loss_on_new_text(fitted, source) < loss_on_new_text(pooled, source)
    model = tiny.load(fitted)
    assert 2 * kv_values_per_token(model) == kv_values_per_token(tiny.load(source))
    if variant.partition("-")[0] not in HOSTS:
        assert tiny.weights(fitted).keys() <= tiny.weights(source).keys()

    ids = torch.randint(1, tiny.VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    padded = model.generate(ids * mask, attention_mask=mask, use_cache=True, **options)
    for row, start in enumerate((0, 4)):
        assert torch.equal(padded[row, start:], model.generate(ids[None, row, start:], use_cache=False, **options)[0])


@pytest.mark.parametrize("variant", ["cohere-norms", "olmo2", "stablelm-norms", "qwen3", "olmo-clipped"])
def test_equal_heads_are_found_and_merged_with_their_norms_without_loss(variant, source, corpus):
    model = tiny.model(variant)
    for block in model.model.layers:
        named = dict(block.self_attn.named_parameters())
        for name, weight in named.items():
            if name.startswith("k_layernorm.norms."):
                weight.data = named[f"k_layernorm.norms.{int(name.split('.')[2]) % 2}.weight"].data.clone()
            elif name.startswith(("k_", "v_")) and weight.numel() > tiny.HEAD_DIM:
                weight.data.view(2, -1)[1] = weight.data.view(2, -1)[0]
    fitted = grouped(tiny.save(model, source), 2, "fitted", calibration=corpus)
    torch.testing.assert_close(tiny.logits(fitted), tiny.logits(model), atol=2e-3, rtol=0)


def test_a_few_steps_of_training_lower_the_loss_as_transformers_measures_it(source, corpus):
    pooled = grouped(source, 2, "pooled")
    trained = run(pooled, corpus, tokens=768)
    before, after = column(trained, "held_out_kl")
    assert after < before and loss_on_new_text(trained, source) < loss_on_new_text(pooled, source)
    assert tiny.weights(trained).keys() == tiny.weights(pooled).keys()


@pytest.mark.parametrize("variant", ["bloom", "mpt"])
def test_alibi_is_exact_for_an_odd_number_of_heads_far_into_a_text(variant, tmp_path):
    model = tiny.model(variant, num_attention_heads=6, hidden_size=48, max_seq_len=600)
    pooled = grouped(tiny.save(model, tmp_path / "source"), 6, "pooled")
    torch.testing.assert_close(tiny.logits(pooled, 600), tiny.logits(model, 600), atol=2e-3, rtol=0)


@pytest.mark.parametrize("variant", ["bloom"])
def test_slopes_follow_their_heads_into_new_groups(source, corpus):
    model = tiny.model("bloom")
    for block in model.transformer.h:
        for fused in block.self_attention.query_key_value.parameters():
            heads = fused.data.view(2, 2, 3, -1)
            heads[1, :, 1:] = heads[0, :, 1:]
    fitted = grouped(tiny.save(model, source), 2, "fitted", calibration=corpus)
    torch.testing.assert_close(tiny.logits(fitted), tiny.logits(model), atol=2e-3, rtol=0)


WITHOUT_UPTRAIN = """
import sys, torch, transformers
sys.modules["uptrain"] = None
for folder, auto in (("decoder", "AutoModelForCausalLM"), ("t5", "AutoModelForSeq2SeqLM")):
    ids = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)("a cat", return_tensors="pt")
    model = getattr(transformers, auto).from_pretrained(folder, trust_remote_code=True)
    torch.save(model.generate(**ids, max_new_tokens=8), f"{folder}.pt")
"""


def test_a_modelling_file_runs_without_uptrain_and_uptrain_never_runs_a_checkpoints_own(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    models = {"decoder": tiny.model("gpt2"), "t5": tiny.t5()}
    outputs = [grouped(tiny.save(model, tmp_path / f"{name}-source"), 2, name) for name, model in models.items()]
    launches.finish(launches.start("-c", WITHOUT_UPTRAIN))
    for out, kind in zip(outputs, ("CausalLM", "Seq2SeqLM"), strict=True):
        assert f'{kind}.from_pretrained(".", trust_remote_code=True)' in (out / "README.md").read_text()
        expected = tiny.load(out).generate(**tiny.tokenizer()("a cat", return_tensors="pt"), max_new_tokens=8)
        assert torch.equal(torch.load(f"{out}.pt"), expected)
        (file,) = out.glob("*.py")
        code = file.read_text()
        file.write_text("raise SystemExit")
        assert (run(out, corpus, f"{out}-trained", tokens=128) / file.name).read_text() == code
