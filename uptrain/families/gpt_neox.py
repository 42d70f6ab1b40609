"""GPT-NeoX, rewritten as phi if its residual is parallel, and as nemotron if it is sequential.

With a parallel residual it normalises a block's input twice, once for attention and once for the MLP. Folding each
norm's scale and shift into the projections that read it leaves phi's single norm. Nemotron stores scales less one.
"""

from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from uptrain.families.host import Host, LazyTensors, RawConfig


def _config(raw: RawConfig, config: PreTrainedConfig) -> RawConfig:
    dropped = {"rotary_pct", "rotary_emb_base", "use_parallel_residual", "hidden_dropout", "auto_map"}
    hosted = {key: value for key, value in raw.items() if key not in dropped}
    if config.use_parallel_residual:
        hosted |= {"model_type": "phi", "architectures": ["PhiForCausalLM"]}
    else:
        hosted |= {"model_type": "nemotron", "architectures": ["NemotronForCausalLM"], "mlp_bias": True}
        hosted |= {"attention_bias": True, "norm_eps": config.layer_norm_eps}
        hosted["num_key_value_heads"] = config.num_attention_heads
    # Where the source relies on a default, the host's own may differ.
    for key in ("hidden_act", "bos_token_id", "eos_token_id", "intermediate_size", "vocab_size"):
        hosted.setdefault(key, getattr(config, key))
    if config.hidden_dropout and config.use_parallel_residual:
        hosted |= {"resid_pdrop": config.hidden_dropout, "embd_pdrop": config.hidden_dropout}
    rope = {key: config.rope_parameters[key] for key in ("rope_theta", "partial_rotary_factor")}
    if "rope_parameters" in raw:
        return hosted | {"rope_parameters": raw["rope_parameters"] | rope}
    return hosted | rope


def _tensors(source: LazyTensors, config: PreTrainedConfig) -> LazyTensors:
    dtype, as_phi = source["gpt_neox.embed_in.weight"]().dtype, config.use_parallel_residual
    output, up, down = ("dense", "fc1", "fc2") if as_phi else ("o_proj", "up_proj", "down_proj")
    norms = ["input_layernorm"] if as_phi else ["input_layernorm", "post_attention_layernorm"]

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
        for kind, identity in (("weight", float(as_phi)), ("bias", 0.0)):
            hosted |= {f"{new}.{norm}.{kind}": partial(constant, identity, config.hidden_size) for norm in norms}
            for part, name in enumerate(("q_proj", "k_proj", "v_proj")):
                hosted[f"{new}.self_attn.{name}.{kind}"] = partial(
                    folded, f"{old}.input_layernorm", f"{old}.attention.query_key_value", part, kind
                )
            hosted[f"{new}.self_attn.{output}.{kind}"] = source.get(
                f"{old}.attention.dense.{kind}", partial(constant, 0.0, config.hidden_size)
            )
            hosted[f"{new}.mlp.{up}.{kind}"] = partial(
                folded, f"{old}.post_attention_layernorm", f"{old}.mlp.dense_h_to_4h", None, kind
            )
            hosted[f"{new}.mlp.{down}.{kind}"] = source[f"{old}.mlp.dense_4h_to_h.{kind}"]
    for head in ("embed_out.weight", "lm_head.weight"):
        if head in source:
            hosted["lm_head.weight"] = source[head]
    scale, shift = (source[f"gpt_neox.final_layer_norm.{kind}"] for kind in ("weight", "bias"))
    if not as_phi:
        return hosted | {"model.norm.weight": lambda: scale() - 1, "model.norm.bias": shift}
    hosted |= {"model.final_layernorm.weight": scale, "model.final_layernorm.bias": shift}
    return hosted | {"lm_head.bias": partial(constant, 0.0, config.vocab_size)}


HOST = Host(_config, _tensors)
