"""GPT-NeoX with a parallel residual, rewritten as phi.

The two differ in that GPT-NeoX normalises a block's input twice, once for attention and once for the MLP.
Folding each norm's scale and shift into the projections that read it leaves phi's single norm.
"""

from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from uptrain.errors import UserError
from uptrain.families.host import LazyTensors, RawConfig


def as_phi_config(raw: RawConfig, config: PreTrainedConfig) -> RawConfig:
    if not config.use_parallel_residual:
        raise UserError(
            "This gpt_neox model has use_parallel_residual=false. No stock architecture with grouped-query "
            "attention computes the same function, so it is not supported."
        )
    dropped = {"rotary_pct", "rotary_emb_base", "use_parallel_residual", "hidden_dropout", "auto_map"}
    hosted = {key: value for key, value in raw.items() if key not in dropped}
    hosted |= {"model_type": "phi", "architectures": ["PhiForCausalLM"]}
    # Where the source relies on a default, phi's own may differ.
    for key in ("hidden_act", "bos_token_id", "eos_token_id", "intermediate_size", "vocab_size"):
        hosted.setdefault(key, getattr(config, key))
    if config.hidden_dropout:
        hosted |= {"resid_pdrop": config.hidden_dropout, "embd_pdrop": config.hidden_dropout}
    rope = {key: config.rope_parameters[key] for key in ("rope_theta", "partial_rotary_factor")}
    if "rope_parameters" in raw:
        return hosted | {"rope_parameters": raw["rope_parameters"] | rope}
    return hosted | rope


def as_phi_tensors(source: LazyTensors, config: PreTrainedConfig) -> LazyTensors:
    dtype = source["gpt_neox.embed_in.weight"]().dtype

    def constant(value: float, size: int) -> Tensor:
        return torch.full((size,), value, dtype=dtype)

    def folded(norm: str, linear: str, part: int | None, kind: str) -> Tensor:
        def rows(tensor: Tensor) -> Tensor:
            if part is None:
                return tensor.float()
            return tensor.unflatten(0, (config.num_attention_heads, 3, -1))[:, part].flatten(0, 1).float()

        weight = rows(source[f"{linear}.weight"]())
        if kind == "weight":
            return (weight * source[f"{norm}.weight"]().float()).to(dtype)
        shift = weight @ source[f"{norm}.bias"]().float()
        return (shift + rows(source[f"{linear}.bias"]()) if f"{linear}.bias" in source else shift).to(dtype)

    hosted: LazyTensors = {"model.embed_tokens.weight": source["gpt_neox.embed_in.weight"]}
    for layer in range(config.num_hidden_layers):
        old, new = f"gpt_neox.layers.{layer}", f"model.layers.{layer}"
        for kind, identity in (("weight", 1.0), ("bias", 0.0)):
            hosted[f"{new}.input_layernorm.{kind}"] = partial(constant, identity, config.hidden_size)
            for part, name in enumerate(("q_proj", "k_proj", "v_proj")):
                hosted[f"{new}.self_attn.{name}.{kind}"] = partial(
                    folded, f"{old}.input_layernorm", f"{old}.attention.query_key_value", part, kind
                )
            hosted[f"{new}.self_attn.dense.{kind}"] = source.get(
                f"{old}.attention.dense.{kind}", partial(constant, 0.0, config.hidden_size)
            )
            hosted[f"{new}.mlp.fc1.{kind}"] = partial(
                folded, f"{old}.post_attention_layernorm", f"{old}.mlp.dense_h_to_4h", None, kind
            )
            hosted[f"{new}.mlp.fc2.{kind}"] = source[f"{old}.mlp.dense_4h_to_h.{kind}"]
    for kind in ("weight", "bias"):
        hosted[f"model.final_layernorm.{kind}"] = source[f"gpt_neox.final_layer_norm.{kind}"]
    for head in ("embed_out.weight", "lm_head.weight"):
        if head in source:
            hosted["lm_head.weight"] = source[head]
    hosted["lm_head.bias"] = partial(constant, 0.0, config.vocab_size)
    return hosted
