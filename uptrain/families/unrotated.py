"""GPT-2, OPT, BLOOM and MPT, which have no rotary positions, each rewritten as the decoder in `modelling`."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from uptrain.errors import UserError
from uptrain.families.family import BLOCKS
from uptrain.families.host import Host, LazyTensors, RawConfig
from uptrain.families.modelling import DECODER, loading_keys

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_REST = ("self_attn.o_proj", "mlp.fc1", "mlp.fc2")
_NORMS = ("attention_norm", "mlp_norm")
_OPT_POSITION_OFFSET = 2


def _decoder_config(raw: RawConfig, config: PreTrainedConfig, **particular: Any) -> RawConfig:
    same = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
    head_dim = config.hidden_size // config.num_attention_heads
    return {
        **loading_keys(DECODER, raw),
        **{key: raw[key] for key in ("dtype", "torch_dtype", "transformers_version") if key in raw},
        **{key: getattr(config, key, None) for key in (*same, "bos_token_id", "eos_token_id", "pad_token_id")},
        "intermediate_size": 4 * config.hidden_size,
        "head_dim": head_dim,
        "attention_scale": head_dim**-0.5,
        "layer_norm_eps": getattr(config, "layer_norm_epsilon", 1e-5),
        **{key: value for key, value in particular.items() if value is not None},
    }


def _gpt2_config(raw: RawConfig, config: PreTrainedConfig) -> RawConfig:
    if config.add_cross_attention:
        raise UserError("This gpt2 has cross-attention, so it is half of a larger model. That is not supported.")
    return _decoder_config(
        *(raw, config),
        max_position_embeddings=config.n_positions,
        intermediate_size=config.n_inner,
        hidden_act=config.activation_function,
        attention_scale=None if config.scale_attn_weights else 1.0,
        scale_by_inverse_layer=config.scale_attn_by_inverse_layer_idx,
    )


def _opt_config(raw: RawConfig, config: PreTrainedConfig) -> RawConfig:
    return _decoder_config(
        *(raw, config),
        max_position_embeddings=config.max_position_embeddings,
        intermediate_size=config.ffn_dim,
        hidden_act=config.activation_function,
        embedding_size=config.word_embed_proj_dim,
        positions_skip_padding=True,
        norm_first=config.do_layer_norm_before,
        final_norm=_opt_has_final_norm(config),
    )


def _opt_has_final_norm(config: PreTrainedConfig) -> bool:
    return config.do_layer_norm_before and not config._remove_final_layer_norm


def _bloom_config(raw: RawConfig, config: PreTrainedConfig) -> RawConfig:
    if config.apply_residual_connection_post_layernorm:
        raise UserError("bloom with apply_residual_connection_post_layernorm=true is not supported.")
    return _decoder_config(
        *(raw, config),
        max_position_embeddings=raw.get("seq_length") or 2048,
        hidden_act="gelu_pytorch_tanh",
        alibi=True,
        embedding_norm=True,
    )


def _mpt_config(raw: RawConfig, config: PreTrainedConfig) -> RawConfig:
    attention = config.attn_config
    if attention.alibi_bias_max != 8:
        raise UserError(
            f"This mpt has alibi_bias_max={attention.alibi_bias_max}, but transformers runs it with 8, "
            "so a conversion could not be checked against it. Only 8 is supported."
        )
    return _decoder_config(
        *(raw, config),
        max_position_embeddings=config.max_seq_len,
        hidden_act="gelu",
        alibi=True,
        attention_scale=attention.softmax_scale,
        clip_qkv=attention.clip_qkv,
    )


class _Rewriting:
    """The host's tensors as they are gathered. It has every bias and scale, so missing ones get neutral values."""

    def __init__(self, source: LazyTensors, config: PreTrainedConfig, embedding: str) -> None:
        self.source, self.config, self.dtype = source, config, source[f"{embedding}.weight"]().dtype
        self.tensors: LazyTensors = {}
        self.keep(embedding, "model.embed_tokens")
        self.keep("lm_head", "lm_head")

    def blocks(self, prefix: str) -> Iterator[tuple[str, str]]:
        return ((f"{prefix}.{layer}", f"{BLOCKS}.{layer}") for layer in range(self.config.num_hidden_layers))

    def keep(self, old: str, new: str) -> None:
        if read := self.source.get(f"{old}.weight"):
            self.tensors[f"{new}.weight"] = read

    def norm(self, old: str, new: str) -> None:
        for kind, neutral in (("weight", torch.ones), ("bias", torch.zeros)):
            default = partial(neutral, self.config.hidden_size, dtype=self.dtype)
            self.tensors[f"{new}.{kind}"] = self.source.get(f"{old}.{kind}", default)

    def linear(self, old: str, new: str, rows: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> None:
        def read(kind: str) -> Tensor:
            if f"{old}.{kind}" in self.source:
                return rows(self.source[f"{old}.{kind}"]()).contiguous()
            return torch.zeros(len(read("weight")), dtype=self.dtype)

        self.tensors |= {f"{new}.{kind}": partial(read, kind) for kind in ("weight", "bias")}

    def block(self, old: str, new: str, norms: tuple[str, str], rest: tuple[str, str, str], **options: Any) -> None:
        for before, after in zip(norms, _NORMS, strict=True):
            self.norm(f"{old}.{before}", f"{new}.{after}")
        for before, after in zip(rest, _REST, strict=True):
            self.linear(f"{old}.{before}", f"{new}.{after}", **options)

    def fused(self, old: str, new: str, rows: Callable[[int, Tensor], Tensor]) -> None:
        for part, name in enumerate(_QKV):
            self.linear(old, f"{new}.{name}", partial(rows, part))


def _gpt2_tensors(source: LazyTensors, config: PreTrainedConfig) -> LazyTensors:
    """Its matrices are stored transposed."""
    host = _Rewriting(source, config, "transformer.wte")
    host.keep("transformer.wpe", "model.embed_positions")
    host.norm("transformer.ln_f", "model.final_layernorm")
    for old, new in host.blocks("transformer.h"):
        host.fused(f"{old}.attn.c_attn", new, lambda part, tensor: tensor.t().chunk(3)[part])
        host.block(old, new, ("ln_1", "ln_2"), ("attn.c_proj", "mlp.c_fc", "mlp.c_proj"), rows=torch.t)
    return host.tensors


def _opt_tensors(source: LazyTensors, config: PreTrainedConfig) -> LazyTensors:
    host, positions = _Rewriting(source, config, "model.decoder.embed_tokens"), "embed_positions.weight"
    host.tensors[f"model.{positions}"] = lambda: source[f"model.decoder.{positions}"]()[_OPT_POSITION_OFFSET:]
    for name in ("project_in", "project_out"):
        host.keep(f"model.decoder.{name}", f"model.{name}")
    if _opt_has_final_norm(config):
        host.norm("model.decoder.final_layer_norm", "model.final_layernorm")
    for old, new in host.blocks("model.decoder.layers"):
        for name in _QKV:
            host.linear(f"{old}.{name}", f"{new}.{name}")
        host.block(old, new, ("self_attn_layer_norm", "final_layer_norm"), ("self_attn.out_proj", "fc1", "fc2"))
    return host.tensors


def _bloom_tensors(source: LazyTensors, config: PreTrainedConfig) -> LazyTensors:
    def rows(part: int, tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (config.n_head, 3, -1))[:, part].flatten(0, 1)

    host = _Rewriting(source, config, "transformer.word_embeddings")
    host.norm("transformer.word_embeddings_layernorm", "model.embedding_norm")
    host.norm("transformer.ln_f", "model.final_layernorm")
    for old, new in host.blocks("transformer.h"):
        host.fused(f"{old}.self_attention.query_key_value", new, rows)
        rest = ("self_attention.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h")
        host.block(old, new, ("input_layernorm", "post_attention_layernorm"), rest)
        host.tensors[f"{new}.self_attn.slopes"] = partial(_alibi_slopes, config.n_head)
    return host.tensors


def _mpt_tensors(source: LazyTensors, config: PreTrainedConfig) -> LazyTensors:
    host = _Rewriting(source, config, "transformer.wte")
    host.norm("transformer.norm_f", "model.final_layernorm")
    for old, new in host.blocks("transformer.blocks"):
        host.fused(f"{old}.attn.Wqkv", new, lambda part, tensor: tensor.chunk(3)[part])
        host.block(old, new, ("norm_1", "norm_2"), ("attn.out_proj", "ffn.up_proj", "ffn.down_proj"))
        host.tensors[f"{new}.self_attn.slopes"] = partial(_alibi_slopes, config.n_heads)
    return host.tensors


def _alibi_slopes(heads: int) -> Tensor:
    """Press et al. 2022: a geometric series down to 2**-8. Heads past a power of two fall between its terms."""
    terms = 2 ** int(math.log2(heads))
    exponents = torch.cat([torch.arange(terms) + 1.0, torch.arange(heads - terms) + 0.5])
    return 2 ** (-8 * exponents / terms)


GPT2 = Host(_gpt2_config, _gpt2_tensors)
OPT = Host(_opt_config, _opt_tensors)
BLOOM = Host(_bloom_config, _bloom_tensors)
MPT = Host(_mpt_config, _mpt_tensors)
