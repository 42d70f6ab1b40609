"""Tiny models, tokenizers and texts, all built by the real libraries."""

import json
import random
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, T5Config, T5ForConditionalGeneration

from uptrain.checkpoint.config import auto_class
from uptrain.families import HOSTS

ROOT = Path(__file__).parents[1]
VOCABULARY = 320
HEADS, HEAD_DIM, LAYERS = 4, 8, 2
FAMILIES = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 24},
    "qwen2": {},
    "phi": {"partial_rotary_factor": 0.5},
    "cohere": {"attention_bias": True},
    "gpt_neox": {"rotary_pct": 0.5},
}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2}
# With FAMILIES, every family and each option that changes its attention. After a dash comes the variant's name.
VARIANTS = {
    "bloom": {},
    "cohere-norms": {"use_qk_norm": True},
    "gemma": {"head_dim": HEAD_DIM, "attention_bias": True},
    "gpt2": {},
    "gpt2-rescaled": {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 48},
    "gpt_neox-sequential": {"use_parallel_residual": False, "rotary_pct": 0.5},
    "gptj": {"rotary_dim": 4, "n_inner": 48},
    "granite": {
        "attention_multiplier": 0.3,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
        "embedding_multiplier": 3.0,
    },
    "mpt": {},
    "mpt-clipped": {"attn_config": {"clip_qkv": 1.0, "softmax_scale": 0.3}},
    "nemotron": {},
    "olmo": {},
    "olmo-clipped": {"clip_qkv": 1.0},
    "olmo2": {"attention_bias": True},
    "olmoe": _EXPERTS,
    "opt": {"ffn_dim": 48},
    "opt-late_norm": {"ffn_dim": 48, "do_layer_norm_before": False, "word_embed_proj_dim": 16, "enable_bias": False},
    "phi-norms": {"qk_layernorm": True, "partial_rotary_factor": 0.5},
    "phi3": {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 64},
    "qwen2_moe": _EXPERTS | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 24},
    "qwen3": {"head_dim": HEAD_DIM},
    "stablelm": {"use_qkv_bias": True, "partial_rotary_factor": 0.5},
    "stablelm-norms": {"qk_layernorm": True, "use_parallel_residual": True, "partial_rotary_factor": 0.5},
}
_FROM_32 = {"factor": 2.0, "original_max_position_embeddings": 32}
SCALED_ROPE = {
    "linear": {"rope_type": "linear", "factor": 2.0},
    "yarn": {"rope_type": "yarn", **_FROM_32},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_FROM_32},
    "longrope": {"rope_type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3], "long_factor": [1, 2, 3, 4], **_FROM_32},
}
_WORDS = "the a red old small cat dog river town sees finds leaves crosses and then but slowly today".split()  # noqa: SIM905

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


def sentences(count, seed=0):
    chooser = random.Random(seed)
    return [" ".join(chooser.choices(_WORDS, k=chooser.randint(8, 40))) + "." for _ in range(count)]


def write_jsonl(file, records):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


@cache
def tokenizer(bos=False):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 2, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(sentences(50), trainer)
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|endoftext|>", eos_token="<|endoftext|>")


def model(family="llama", seed=0, **options):
    """Random, with biases and norms far from their defaults, and attention far from uniform."""
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": HEADS * HEAD_DIM,
        "intermediate_size": 48,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "max_position_embeddings": 64,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    shape |= {} if family.partition("-")[0] in HOSTS else {"num_key_value_heads": HEADS}
    config = AutoConfig.for_model(family.partition("-")[0], **shape | (FAMILIES | VARIANTS)[family] | options)
    return _randomised(AutoModelForCausalLM.from_config(config), seed)


def t5(untied=False):
    """With fewer layers in the decoder than the encoder. Untied, it is laid out as version 1.1 and Flan are."""
    shape = {"d_model": 24, "d_kv": HEAD_DIM, "d_ff": 48, "num_heads": HEADS, "num_layers": 3, "num_decoder_layers": 2}
    later = {"tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"} if untied else {}
    tokens = {"vocab_size": VOCABULARY, "n_positions": 64, "decoder_start_token_id": 0, "eos_token_id": 0}
    built = T5ForConditionalGeneration(T5Config(**shape, **later, **tokens))
    if untied:
        built.lm_head.weight = torch.nn.Parameter(built.lm_head.weight.clone())
    return _randomised(built, 0)


def _randomised(built, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, weight in built.named_parameters():
        is_scale = (weight.dim() == 1 or "norm" in name) and name.endswith("weight")
        weight.data = is_scale + 0.2 * torch.randn(weight.shape, generator=generator)
    return built.eval()


def save(built, folder, bos=False, **options):
    built.save_pretrained(folder, **options)
    tokenizer(bos).save_pretrained(folder)
    return folder


def load(folder, **options):
    auto = auto_class(AutoConfig.from_pretrained(folder))
    loaded, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return loaded


@torch.no_grad()
def logits(built, length=48):
    ids = torch.randint(VOCABULARY, (3, length), generator=torch.Generator().manual_seed(7))
    built = load(built) if isinstance(built, Path) else built
    return built(ids, **{"decoder_input_ids": ids.flip(0)} if built.config.is_encoder_decoder else {}).logits


def weights(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


def files_that_mention(path, folder):
    """Also links that lead out of `folder`."""
    return [
        file
        for file in folder.rglob("*")
        if (file.is_symlink() and file.readlink().is_absolute())
        or (file.is_file() and bytes(path) in file.read_bytes())
    ]
