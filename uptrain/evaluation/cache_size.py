"""Measure the KV cache that a model really builds."""

from copy import deepcopy

import torch
from transformers import CacheLayerMixin, PreTrainedModel

_TOKENS = 2


def kv_values_per_token(model: PreTrainedModel) -> int:
    """An encoder-decoder's is for each token that it writes. It caches as much again for each that it reads."""
    return kv_values(model, [1])[0]


@torch.no_grad()
def kv_values(model: PreTrainedModel, lengths: list[int]) -> list[int]:
    """For one request of each length, as its last token is decoded."""
    ids = torch.zeros(1, _TOKENS, dtype=torch.long, device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, use_cache=True, return_dict_in_generate=True
    )
    cache = getattr(output.cache, "self_attention_cache", output.cache)
    used = [layer for layer in cache.layers if layer.keys is not None]
    widths = [(layer.keys.numel() + layer.values.numel()) // layer.keys.shape[-2] for layer in used]
    return [
        sum(width * _tokens_held(layer, length) for layer, width in zip(used, widths, strict=True))
        for length in lengths
    ]


def _tokens_held(layer: CacheLayerMixin, length: int) -> int:
    """A copy of the layer is filled with one number a token, which shows what it drops at any length for no cost."""
    if length <= layer.get_seq_length():
        return length
    layer = deepcopy(layer)
    layer.keys = layer.values = one = layer.keys[:, :1, :, :1]
    for tokens in (length - layer.get_seq_length() - 1, 1):
        held, _ = layer.update(*[one.new_zeros(1, 1, tokens, 1)] * 2)
    return held.shape[-2]
