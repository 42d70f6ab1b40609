"""Measure the KV cache that a model really builds."""

import torch
from transformers import PreTrainedModel

_TOKENS = 2


@torch.no_grad()
def kv_values_per_token(model: PreTrainedModel) -> int:
    """An encoder-decoder's is for each token that it writes. It caches as much again for each that it reads."""
    ids = torch.zeros(1, _TOKENS, dtype=torch.long, device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, use_cache=True, return_dict_in_generate=True
    )
    cache = getattr(output.past_key_values, "self_attention_cache", output.past_key_values)
    used = [layer for layer in cache.layers if layer.keys is not None]
    return sum((layer.keys.numel() + layer.values.numel()) // layer.keys.shape[-2] for layer in used)
