"""Measure the KV cache that a model really builds."""

import torch
from transformers import PreTrainedModel

_TOKENS = 2


@torch.no_grad()
def kv_values_per_token(model: PreTrainedModel) -> int:
    ids = torch.zeros(1, _TOKENS, dtype=torch.long, device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, use_cache=True, return_dict_in_generate=True
    )
    cache = output.past_key_values
    return sum((layer.keys.numel() + layer.values.numel()) // layer.keys.shape[-2] for layer in cache.layers)
