"""Attend to a latent cache as it is. transformers expands it to every head's keys and values for each new token."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from uptrain.checkpoint.attention import PADDED_ATTENTION, padded_attention

_LATENT_ATTENTION = "uptrain_latent"
# Expanding a token's latent takes as much arithmetic as a head's width of queries do to read it in place.
_MOST_QUERIES_IN_PLACE = 32


def read_latents_in_place(model: PreTrainedModel) -> bool:
    """From now on. Returns whether the model has any."""
    attentions: list[Any] = [module for module in model.modules() if hasattr(module, "expand_kv")]
    for attention in attentions:
        attention.expand_kv = _unexpanded
        model.config._attn_implementation = _LATENT_ATTENTION
    return bool(attentions)


def _unexpanded(*cached: Tensor) -> tuple[Tensor, ...]:
    return cached


def latent_attention(
    module: Any, query: Tensor, latent: Tensor, rotating: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """The latent's readers are applied to the few queries and outputs, and not to every cached token."""
    heads, queries = query.shape[1:3]
    if queries > (1 if mask is None else _MOST_QUERIES_IN_PLACE):
        key, value = type(module).expand_kv(module, latent, rotating)
        return padded_attention(module, query, key, value, mask, **options)
    widths = module.qk_nope_head_dim, module.v_head_dim
    for_keys, for_values = module.kv_b_proj.weight.unflatten(0, (heads, -1)).split(widths, dim=1)
    latent, rotating, query = latent[:, 0], rotating[:, 0], query * options["scaling"]
    absorbed = torch.einsum("bhqs,hsr->bhqr", query[..., : widths[0]], for_keys).flatten(1, 2)
    scores = torch.baddbmm(query[..., widths[0] :].flatten(1, 2) @ rotating.mT, absorbed, latent.mT)
    if mask is not None:
        scores.unflatten(1, (heads, queries)).masked_fill_(~mask, torch.finfo(scores.dtype).min)
    mixed = scores.softmax(-1, dtype=torch.float32).to(latent.dtype) @ latent
    return torch.einsum("bhqr,hvr->bqhv", mixed.unflatten(1, (heads, queries)), for_values), None


AttentionInterface.register(_LATENT_ATTENTION, latent_attention)
AttentionMaskInterface.register(_LATENT_ATTENTION, AttentionMaskInterface()[PADDED_ATTENTION])
