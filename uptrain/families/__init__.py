"""What uptrain knows about each model family, as data."""

from uptrain.errors import UserError
from uptrain.families import gpt_neox, gptj
from uptrain.families.family import BLOCKS, Family
from uptrain.families.host import Host

__all__ = ["BLOCKS", "FAMILIES", "HOSTS", "Family", "family_of"]

_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_LAYER_NORMS = ("self_attn.q_layernorm", "self_attn.k_layernorm")

FAMILIES = {
    "cohere": Family(interleaved_rope=True, norms=_NORMS),
    "gemma": Family(),
    "granite": Family(),
    "llama": Family(),
    "mistral": Family(),
    "olmo": Family(),
    "olmo2": Family(norms=_NORMS, norm_after_attention=True),
    "olmoe": Family(norms=_NORMS),
    "phi": Family(
        output="self_attn.dense",
        norms=_LAYER_NORMS,
        caveat="It is a phi checkpoint, whose grouped heads llama.cpp and older versions of vLLM don't load.",
    ),
    "phi3": Family(fused="self_attn.qkv_proj"),
    "qwen2": Family(),
    "qwen2_moe": Family(),
    "qwen3": Family(norms=_NORMS),
    "stablelm": Family(norms=_LAYER_NORMS),
}

# Families that ignore `num_key_value_heads`, each rewritten as an equivalent one that honours it.
HOSTS = {
    "gpt_neox": Host(gpt_neox.as_phi_config, gpt_neox.as_phi_tensors),
    "gptj": Host(gptj.as_phi_config, gptj.as_phi_tensors),
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join(sorted(FAMILIES | HOSTS))
        raise UserError(f"The model type {model_type!r} is not supported. Known types: {known}.")
    return FAMILIES[model_type]
