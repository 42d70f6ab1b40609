"""The converted model's config: the source's, with only what has to change."""

import torch

from uptrain.checkpoint.config import Geometry, parse_config, skeleton
from uptrain.errors import UserError
from uptrain.families import BLOCKS, family_of
from uptrain.families.host import RawConfig
from uptrain.families.modelling.modeling_grouped_decoder import ALIBI_COLUMNS
from uptrain.hardware import WIDEST_FLASH_HEAD


def target_config(source: RawConfig, groups: int, widen: int) -> RawConfig:
    geometry = Geometry.of(parse_config(source))
    if geometry.kv_heads % groups:
        valid = ", ".join(str(n) for n in range(1, geometry.kv_heads + 1) if geometry.kv_heads % n == 0)
        raise UserError(
            f"--groups {groups} does not divide the model's {geometry.kv_heads} KV heads. Choose from {valid}."
        )
    target = source | {"num_key_value_heads": groups // widen}
    if widen == 1:
        return target
    if family_of(source["model_type"]).cross_attention:
        raise UserError("--widen is not for T5: one width serves its encoder and decoder, which rules out wider heads.")
    if (width := geometry.head_dim * widen + ALIBI_COLUMNS * bool(source.get("alibi"))) > WIDEST_FLASH_HEAD:
        raise UserError(
            f"--widen {widen} needs attention of width {width}, and FlashAttention stops at {WIDEST_FLASH_HEAD}. "
            "Choose a smaller one."
        )
    model = skeleton(parse_config(source))
    if family_of(source["model_type"]).normalises_keys(model.state_dict()) or source.get("clip_qkv"):
        raise UserError("--widen mixes the rows of several heads, which this model's key norm or clip_qkv rules out.")
    target |= {"head_dim": geometry.head_dim * widen} | _repeated_frequencies(source, widen)
    if not _has_heads_of_width(target, geometry.head_dim * widen):
        raise UserError(
            f"--widen can't be stored as {source['model_type']}, which ties its heads' width to its hidden size."
        )
    return target


def _has_heads_of_width(config: RawConfig, width: int) -> bool:
    try:
        block = skeleton(parse_config(config)).get_submodule(f"{BLOCKS}.0")
    except UserError:  # Some configs check the RoPE factors against the hidden size.
        return False
    return block.get_submodule(family_of(config["model_type"]).attention).head_dim == width


def _repeated_frequencies(source: RawConfig, widen: int) -> RawConfig:
    """Config keys that make a wider head rotate at each of the source's frequencies `widen` times over.

    `longrope` is the one stock RoPE type that sets each frequency separately.
    """
    config = parse_config(source)
    rope = config.rope_parameters
    if rope["rope_type"] == "dynamic":
        raise UserError("--widen can't express dynamic RoPE scaling, whose frequencies change with the length.")
    rotary = skeleton(config).base_model.rotary_emb
    if not (count := len(rotary.inv_freq)):
        return {}
    stock = rope["rope_theta"] ** -(torch.arange(count * widen, dtype=torch.float64) / (count * widen))
    short = long = rotary.inv_freq.double()
    switch_at = config.max_position_embeddings
    if rope["rope_type"] == "longrope":
        long = short * torch.tensor(rope["short_factor"]) / torch.tensor(rope["long_factor"])
        switch_at = rope["original_max_position_embeddings"]
    scaling = {
        "rope_type": "longrope",
        "short_factor": (stock / short.repeat_interleave(widen)).tolist(),
        "long_factor": (stock / long.repeat_interleave(widen)).tolist(),
        "factor": config.max_position_embeddings / switch_at,
        "attention_factor": float(rotary.attention_scaling),
        "original_max_position_embeddings": switch_at,
    }
    if rope["rope_type"] == "yarn":  # vLLM's own longrope ignores attention_factor, and reads these.
        scaling |= dict.fromkeys(("short_mscale", "long_mscale"), scaling["attention_factor"])
    # transformers lets a top-level value of this key override the one above.
    changes = {key: switch_at for key in ["original_max_position_embeddings"] if key in source}
    spelling = "rope_parameters" if source.get("rope_parameters") else "rope_scaling"
    kept = {k: v for k, v in (source.get(spelling) or {}).items() if k in ("rope_theta", "partial_rotary_factor")}
    return changes | {spelling: kept | scaling}
