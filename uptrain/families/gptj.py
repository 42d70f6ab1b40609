"""GPT-J, rewritten as phi.

They differ in that GPT-J has no attention biases, and rotates neighbouring rows where phi pairs one half with the
other. Reordering Q's and K's rows alike leaves every score as it was.
"""

from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from uptrain.families.host import Host, LazyTensors, RawConfig


def _config(raw: RawConfig, config: PreTrainedConfig) -> RawConfig:
    kept = ("dtype", "torch_dtype", "transformers_version", "pad_token_id", "use_cache")
    same = ("vocab_size", "bos_token_id", "eos_token_id", "tie_word_embeddings", "initializer_range", "resid_pdrop")
    return {
        **{key: raw[key] for key in kept if key in raw},
        **{key: getattr(config, key) for key in same},
        "model_type": "phi",
        "architectures": ["PhiForCausalLM"],
        "num_hidden_layers": config.n_layer,
        "hidden_size": config.n_embd,
        "intermediate_size": config.n_inner or 4 * config.n_embd,
        "num_attention_heads": config.n_head,
        "max_position_embeddings": config.n_positions,
        "hidden_act": config.activation_function,
        "layer_norm_eps": config.layer_norm_epsilon,
        "rope_theta": 10_000.0,
        "partial_rotary_factor": config.rotary_dim * config.n_head / config.n_embd,
    }


def _tensors(source: LazyTensors, config: PreTrainedConfig) -> LazyTensors:
    zeros = partial(torch.zeros, config.n_embd, dtype=source["transformer.wte.weight"]().dtype)
    turning, head_dim = config.rotary_dim, config.n_embd // config.n_head
    order = [*range(0, turning, 2), *range(1, turning, 2), *range(turning, head_dim)]

    def reordered(name: str) -> Tensor:
        return source[name]().unflatten(0, (config.n_head, head_dim))[:, order].flatten(0, 1)

    hosted: LazyTensors = {"model.embed_tokens.weight": source["transformer.wte.weight"]}
    renamed = {"transformer.ln_f": "model.final_layernorm", "lm_head": "lm_head"}
    for layer in range(config.n_layer):
        old, new = f"transformer.h.{layer}", f"model.layers.{layer}"
        parts = {"ln_1": "input_layernorm", "mlp.fc_in": "mlp.fc1", "mlp.fc_out": "mlp.fc2"}
        parts |= {"attn.v_proj": "self_attn.v_proj", "attn.out_proj": "self_attn.dense"}
        renamed |= {f"{old}.{before}": f"{new}.{after}" for before, after in parts.items()}
        for name in ("q_proj", "k_proj"):
            hosted[f"{new}.self_attn.{name}.weight"] = partial(reordered, f"{old}.attn.{name}.weight")
        hosted |= {f"{new}.self_attn.{name}.bias": zeros for name in ("q_proj", "k_proj", "v_proj", "dense")}
    for name, read in source.items():
        module, _, kind = name.rpartition(".")
        if module in renamed:
            hosted[f"{renamed[module]}.{kind}"] = read
    return hosted


HOST = Host(_config, _tensors)
