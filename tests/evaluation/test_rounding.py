import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from transformers import AutoModelForCausalLM, DeepseekV3Config, DynamicCache

from tests import tiny
from tests.conversions import grouped
from tests.evaluation.test_length import granite_swa
from uptrain.checkpoint.rounding import rounded, rounded_cache
from uptrain.cli import main
from uptrain.engine.attention import PACKED_ATTENTION, boundary_arguments
from uptrain.errors import UserError
from uptrain.report.results import Results
from uptrain.settings.rounding import BITS

IDS = torch.randint(tiny.VOCABULARY, (1, 24), generator=torch.Generator().manual_seed(0))


def latent():
    sizes = {"kv_lora_rank": 48, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8, "q_lora_rank": None}
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = DeepseekV3Config(vocab_size=tiny.VOCABULARY, num_hidden_layers=2, **sizes, **shape)
    return tiny._randomised(AutoModelForCausalLM.from_config(config), seed=0)


def by_gguf(values, kind):
    kind = GGMLQuantizationType[kind.upper()]
    return torch.from_numpy(quants.dequantize(quants.quantize(values.contiguous().numpy(), kind), kind))


@torch.no_grad()
def first_layers_cache(model, kind):
    cache = DynamicCache(config=model.config)
    with rounded_cache(model, kind):
        model(IDS, cache=cache)
    return cache.layers[0].keys, cache.layers[0].values


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_blocks_and_their_size_are_ggufs_bit_for_bit(kind):
    values = torch.randn(500, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 3, 500)[:, None]
    values[0], values[1, :32] = 0, torch.tensor([127, *np.arange(-15.5, 15)])
    assert torch.equal(rounded(values, kind), by_gguf(values, kind))
    numbers, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind.upper()]]
    assert BITS[kind] == 8 * size / numbers


def test_fp8_has_three_bits_of_mantissa_and_saturates():
    assert rounded(torch.tensor([1.06, 1.07, -1000, 0.0009, 0.002]), "fp8").tolist() == [1, 1.125, -448, 0, 2**-9]


@pytest.mark.parametrize(("width", "key_part", "value_part"), [(96, 1, 1), (128, 128, 64), (192, 64, 64)])
def test_heads_are_rotated_first_where_llama_cpp_rotates_them(width, key_part, value_part):
    model = tiny.model(head_dim=width)
    pairs = zip(first_layers_cache(model, None), first_layers_cache(model, "q4_0"), strict=True)
    for (exact, cached), part in zip(pairs, (key_part, value_part), strict=True):
        signs = torch.tensor([[(-1.0) ** (row & column).bit_count() for row in range(part)] for column in range(part)])
        rotation = torch.block_diag(*[signs / part**0.5] * (width // part))
        # A product's last bit can move a number over a step.
        assert ((by_gguf(exact @ rotation, "q4_0") @ rotation - cached).abs() < 1e-4).float().mean() > 0.97


def test_a_latent_is_rounded_after_its_norm_in_one_row_with_the_rotating_key():
    exact, cached = (torch.cat(first_layers_cache(latent(), kind), -1) for kind in (None, "q4_0"))
    assert cached.shape[-1] == 64 and torch.equal(cached, by_gguf(exact, "q4_0"))


@torch.no_grad()
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "bloom", "gpt2", "gptj", "mpt", "opt", "latent", "windowed", "own"])
def test_one_pass_with_no_cache_equals_decoding_from_a_rounded_one(family):
    builders = {
        "latent": latent,
        "windowed": granite_swa,
        "own": lambda: tiny.load(grouped(tiny.save(tiny.model("bloom"), "bloom"), 2, "grouped")),
    }
    model = builders.get(family, lambda: tiny.model(family))().double()
    exact, cache = model(IDS).logits, DynamicCache(config=model.config)
    with rounded_cache(model, "fp8"):
        at_once = model(IDS, use_cache=False).logits
        steps = [model(part, cache=cache).logits for part in IDS.split([22, 1, 1], dim=1)]
    torch.testing.assert_close(torch.cat(steps, dim=1), at_once, atol=1e-4, rtol=0)
    for layer in cache.layers:
        assert all(torch.equal(rounded(each, "fp8"), each.float()) for each in (layer.keys, layer.values))
    assert (at_once - exact).abs().max() > 1e-3 and torch.equal(model(IDS).logits, exact)


@torch.no_grad()
@pytest.mark.parametrize("build", [tiny.model, latent, granite_swa])
def test_packed_documents_are_rounded_as_each_is_alone(build):
    model, positions = build().double(), torch.cat([torch.arange(20), torch.arange(4)])
    with rounded_cache(model, "fp8"):
        alone = torch.cat([model(part, use_cache=False).logits for part in IDS.split([20, 4], dim=1)], dim=1)
        model.config._attn_implementation = PACKED_ATTENTION
        boundaries = boundary_arguments(positions, PACKED_ATTENTION)
        packed = model(IDS, position_ids=positions[None], use_cache=False, **boundaries).logits
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=0)


def test_each_rounding_is_a_row_with_its_own_size_and_answers(data_dir, tmp_path, capsys):
    source = tiny.save(tiny.model(head_dim=32), tmp_path / "source")
    command = f"eval {source} {grouped(source, 2, 'half')} --tasks kl,gsm8k_loss --windows 2 --data-dir {data_dir}"
    assert main([*command.split(), "--round-first", "fp8,q8_0,q4_0", "--round-others", "fp8", "--out", "eval"]) == 0
    results = Results.read(tmp_path / "eval")
    assert [model.kv_bytes_per_token for model in results.models] == [1024, 512, 544, 288, 512, 256]
    none, fp8, q8_0, q4_0, *_ = (model.scores["kl"].value for model in results.models)
    assert none == 0 < q8_0 < fp8 < q4_0
    assert len({model.scores["gsm8k_loss"].value for model in results.models}) == 6
    printed = " ".join(capsys.readouterr().out.split())
    assert results.judged.label == "half" and "half + fp8" in printed
    assert "+ q8_0 has a lower KL" in printed and "It loads in transformers, vLLM" in printed


def test_what_no_server_can_round_is_refused_before_any_scoring(source, corpus, capsys):
    options = ["--tasks", "perplexity", "--text", str(corpus), "--round-first", "q4_0", "--out", "eval"]
    assert main(["eval", str(source), *options]) == 1
    output = capsys.readouterr().err
    assert "rows of 8 numbers" in output and "Scoring" not in output
    with pytest.raises(UserError, match="encoder-decoder"), rounded_cache(tiny.t5(), "fp8"):
        pass
