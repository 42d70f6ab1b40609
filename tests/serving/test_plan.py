import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from uptrain.checkpoint.sizing import Size
from uptrain.cli import main
from uptrain.serving.plan import plan
from uptrain.settings import PlanSettings

LLAMA_2 = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "intermediate_size": 11008,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
LLAMA_3 = LLAMA_2 | {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
GPT_2 = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257, "n_positions": 1024}
DEEPSEEK_V3 = AutoConfig.for_model("deepseek_v3").to_dict()


def planned(tmp_path, config, **options):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return plan(PlanSettings(model=tmp_path, **options))


@pytest.mark.parametrize(
    ("config", "size"), [(LLAMA_2, 524_288), (LLAMA_3, 131_072), (GPT_2, 36_864), (DEEPSEEK_V3, 61 * 576 * 2)]
)
def test_known_sizes_without_torch_or_transformers(config, size, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    blocked = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None"
    program = f"{blocked}; from uptrain.cli import main; main(['plan', '--json'])"
    assert json.loads(subprocess.check_output([sys.executable, "-c", program]))["kv_bytes_per_token"] == size


def test_figures_worked_by_hand(tmp_path):
    assert planned(tmp_path, LLAMA_3, context="128k", batch=1).options[0].bits16.bytes == 16 * 2**30
    result = planned(tmp_path, LLAMA_2, gpu="a100", batch=8, tokens="1B")
    now, _, eight, *_ = result.options
    assert [option.groups for option in result.options] == [32, 16, 8, 4, 2, 1]
    # 72 GiB less 12.55 of weights, at 2 GiB a request; 13.5 GB of weights and 17.2 of cache, at 2,039 GB/s.
    assert (now.bits16.requests, now.fp8.requests) == (29, 59)
    assert now.bits16.decode_tokens_per_second == pytest.approx(532, abs=1)
    assert [budget.tokens for budget in eight.budgets] == [100 * 10**9, 10**9]
    # 3 passes of 11.6 GFLOP a token and the teacher's 13.2, with 0.57 of attention in each, at 40% of 312 TFLOP/s.
    assert eight.budgets[1].gpu_hours == pytest.approx(112, abs=1)
    longer = planned(tmp_path, LLAMA_2, gpu="a100", tokens="1B", seq_len="32k")
    assert longer.options[2].budgets[1].gpu_hours == pytest.approx(183, abs=1)  # Attention is then 8.6.
    half = result.windows[1]
    assert half.options == "--window 512 --windowed-layers 16" and half.bits16.bytes == now.bits16.bytes * 9 // 16
    assert "GPU-hours for 100B tokens" in str(result)
    assert planned(tmp_path, LLAMA_2, gpu_memory=24, gpu_bandwidth=1000).options[0].bits16.requests == 4


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mistral", "sliding_window": 1024},
        {"model_type": "phi3", "partial_rotary_factor": 0.75},
        {
            "model_type": "granite_swa",
            "sliding_window": 512,
            "layer_types": ["sliding_attention", "full_attention"] * 16,
        },
    ],
)
def test_no_windows_are_listed_where_convert_has_none_to_give(changes, tmp_path):
    assert planned(tmp_path, LLAMA_2).windows and not planned(tmp_path, LLAMA_2 | changes).windows


def test_tensor_parallel_sizes_and_caches_that_are_copied(tmp_path):
    result = planned(tmp_path, LLAMA_2 | {"num_attention_heads": 40, "hidden_size": 5120}, gpus=8)
    options = {option.groups: option for option in result.options}
    assert (options[10].tensor_parallel_sizes, options[4].tensor_parallel_sizes) == ([1, 2], [1, 2, 4, 8])
    assert options[1].bits16.requests == pytest.approx(options[8].bits16.requests, rel=0.01)


def test_a_latent_is_copied_to_each_gpu_and_takes_more_arithmetic(tmp_path):
    alone, shared = (planned(tmp_path, LLAMA_2, gpus=gpus) for gpus in (1, 8))
    quarter, eight_groups = alone.latents[2], alone.options[2]
    assert quarter.options == "--latent 1792 --rope-dim 256" and quarter.options in str(alone)
    assert quarter.bits16.bytes == eight_groups.bits16.bytes and quarter.parameters > eight_groups.parameters
    assert shared.latents[2].bits16.requests == pytest.approx(shared.options[2].bits16.requests / 8, rel=0.02)
    # Each of 128 heads multiplies by 576 numbers and then by 512, where a usual head has 128 and 128.
    assert [Size.of(config).attention_flops(1) for config in (DEEPSEEK_V3, LLAMA_2)] == [61 * 278_528, 32 * 16_384]
    assert not planned(tmp_path, GPT_2).latents


SMALL = {"num_hidden_layers": 6, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 64, "pad_token_id": 0}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 32}
CACHES = {
    "mistral": GROUPED | {"sliding_window": 8},
    "qwen2": GROUPED | {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 4},
    "qwen3": GROUPED | {"sliding_window": 8, "head_dim": 16},
    "gemma2": GROUPED | {"sliding_window": 8},
    "gemma3_text": GROUPED | {"sliding_window": 8},
    "falcon": {"multi_query": True},
    "gpt_bigcode": {},
    "lfm2": GROUPED | {"full_attn_idxs": [1, 4]},
    "jamba": GROUPED | {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
}


@pytest.mark.parametrize("family", CACHES)
def test_the_size_is_that_of_the_cache_that_transformers_builds(family):
    raw = {"model_type": family, **SMALL, **CACHES[family]}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**raw))
    layers = model(torch.ones(1, 20, dtype=torch.long), use_cache=True).past_key_values.layers
    cached = [layer for layer in layers if getattr(layer, "keys", None) is not None and layer.keys.numel()]
    # transformers drops a window's oldest token as soon as it is done with it, where a server keeps the slot.
    expected = sum(2 * layer.keys[:, :, 0].numel() * (layer.keys.shape[2] + layer.is_sliding) for layer in cached)
    assert Size.of(raw).cached_values(20) == Size.of(model.config.to_dict()).cached_values(20) == expected


@pytest.mark.parametrize(
    "family",
    ["llama", "gemma", "gemma2", "persimmon", "gpt2", "gpt_neox", "falcon", "mixtral", "qwen2_moe", "deepseek_v3"],
)
def test_the_parameter_count_is_within_a_percent(family):
    config = AutoConfig.for_model(family)
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(config).num_parameters()
    assert Size.of(config.to_dict()).parameters == pytest.approx(expected, rel=0.01)


def test_a_latent_cache_is_sized_but_not_offered_for_conversion(tmp_path):
    result = planned(tmp_path, DEEPSEEK_V3)
    assert len(result.options) == 1 and "no heads to merge" in str(result) and result.gpus == 32


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (LLAMA_2 | {"model_type": "mine", "n_head_kv": 8}, [], "does not know the model type"),
        (LLAMA_2 | {"num_key_value_heads": "8"}, [], "num_key_value_heads in config.json"),
        (LLAMA_2 | {"model_type": "llava", "num_hidden_layers": 40}, [], "reads it as a llava model with 32"),
        (LLAMA_2 | {"num_hidden_layers": 10**12}, [], "the limit is 4,096"),
        ({"model_type": "llava", "text_config": LLAMA_2 | {"num_hidden_layers": 10**9}}, [], "the limit is 4,096"),
        ({"model_type": "mimo_v2_flash"}, [], "cache other sizes than its heads imply"),
        (LLAMA_2, ["--gpu", "tpu"], "--gpu-memory"),
    ],
)
def test_bad_input_names_its_cause(config, flags, cause, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["plan", ".", *flags]) == 1
    assert cause in capsys.readouterr().err


def test_the_first_qwen_counts_its_gate_in_its_width():
    size = Size.of(LLAMA_2 | {"model_type": "qwen", "intermediate_size": 22016, "vocab_size": 151936})
    assert size.parameters == pytest.approx(7.72e9, rel=0.001)
