"""The sizes in a config.json, under each family's names for them."""

from collections.abc import Callable
from typing import Any

from uptrain.errors import UserError

SPELLINGS = {
    "layers": ("num_decoder_layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden": ("hidden_size", "n_embd", "d_model", "n_embed"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "vocabulary": ("vocab_size", "padded_vocab_size"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "multi_query_group_num"),
    "head_dim": ("head_dim", "d_kv", "kv_channels"),
    "intermediate": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff"),
    "context": ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
}
# Each is many times the largest in any published model.
_LIMITS = {
    **dict.fromkeys(("layers", "heads", "kv_heads"), 2**12),
    **dict.fromkeys(("hidden", "head_dim", "intermediate", "vocabulary", "experts"), 2**24),
    "context": 2**30,
}

Lookup = Callable[[str], Any]


def dimension(get: Lookup, name: str) -> int:
    """0 if the config doesn't say."""
    for key in SPELLINGS[name]:
        if (value := get(key)) is not None:
            if not isinstance(value, int) or value < 0:
                raise UserError(f"{key} in config.json must be one whole number for all layers, not {value!r}.")
            return value
    return 0


def stretched(context: int, get: Lookup) -> int:
    """YaRN is often switched on without the config's own context being raised. A windowed conversion's is final."""
    rope = get("rope_parameters") or get("rope_scaling") or {}
    if (rope.get("rope_type") or rope.get("type")) != "yarn" or get("model_type") == "granite_swa":
        return context
    return max(context, int((rope.get("original_max_position_embeddings") or context) * (rope.get("factor") or 1)))


def require_plausible(raw: dict[str, Any]) -> None:
    """Before transformers builds a list or a module for each of a billion layers."""
    for name, limit in _LIMITS.items():
        for key in SPELLINGS[name]:
            if isinstance(raw.get(key), int) and raw[key] > limit:
                raise UserError(f"{key} in config.json is {raw[key]:,}, and the limit is {limit:,}.")
    for part in raw.values():
        if isinstance(part, dict):
            require_plausible(part)
