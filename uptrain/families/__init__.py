"""What uptrain knows about each model family, as data."""

from typing import Any

from transformers import PreTrainedModel

from uptrain.errors import UserError
from uptrain.families import gpt_neox, gptj, modelling, t5, unrotated
from uptrain.families.family import BLOCKS, Family

__all__ = ["BLOCKS", "FAMILIES", "HOSTS", "Family", "blocks_of", "family_of"]

_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_LAYER_NORMS = ("self_attn.q_layernorm", "self_attn.k_layernorm")


def _t5_attention(name: str, cross_attention: Family | None = None) -> Family:
    query, key, value, output = (f"{name}.{projection}" for projection in "qkvo")
    return Family("decoder.block", name, query, key, value, output, cross_attention=cross_attention)


FAMILIES = {
    "cohere": Family(interleaved_rope=True, norms=_NORMS),
    "gemma": Family(),
    "granite": Family(),
    "llama": Family(),
    "mistral": Family(),
    "nemotron": Family(),
    "olmo": Family(),
    "olmo2": Family(norms=_NORMS, norm_after_attention=True),
    "olmoe": Family(norms=_NORMS),
    "phi": Family(output="self_attn.dense", norms=_LAYER_NORMS),
    "phi3": Family(fused="self_attn.qkv_proj"),
    "qwen2": Family(),
    "qwen2_moe": Family(),
    "qwen3": Family(norms=_NORMS),
    "stablelm": Family(norms=_LAYER_NORMS),
    modelling.DECODER: Family(slopes="self_attn.slopes"),
    modelling.T5: _t5_attention("layer.0.SelfAttention", _t5_attention("layer.1.EncDecAttention")),
}

# What a target can write, though it is no source.
_OUTPUTS = {
    "deepseek_v3": Family(key="self_attn.kv_a_proj_with_mqa", value="self_attn.kv_b_proj"),
    "granite_swa": Family(),
}

# Families that ignore `num_key_value_heads`, each rewritten as an equivalent one that honours it.
HOSTS = {
    "bloom": unrotated.BLOOM,
    "gpt2": unrotated.GPT2,
    "gpt_neox": gpt_neox.HOST,
    "gptj": gptj.HOST,
    "mpt": unrotated.MPT,
    "opt": unrotated.OPT,
    "t5": t5.HOST,
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES | _OUTPUTS:
        known = ", ".join(sorted((FAMILIES | HOSTS).keys() - modelling.MODELLING_FILES.keys()))
        raise UserError(f"The model type {model_type!r} is not supported. Known types: {known}.")
    return (FAMILIES | _OUTPUTS)[model_type]


def blocks_of(model: PreTrainedModel) -> Any:
    return model.get_submodule(family_of(model.config.model_type).blocks)
