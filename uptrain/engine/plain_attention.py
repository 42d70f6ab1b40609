"""Causal attention by plain matrix products, for short documents on a CPU that multiplies bfloat16.

Without AMX, PyTorch's flash kernel doesn't use those instructions. This is 2 to 3 times as fast there, and needs no
padding for a latent's narrower values.
"""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from uptrain.runtime.hardware import has_bfloat16_without_amx

_QUERIES_AT_ONCE = 128
# The attention's shares are kept for the backward pass, and they grow with the square of the length.
_LONGEST = 1024


def is_faster(query: Tensor) -> bool:
    # A dry run's tensors are fake, and only say that they are on the CPU.
    is_suited = query.is_cpu and not is_fake(query) and has_bfloat16_without_amx()
    is_short = _QUERIES_AT_ONCE < query.shape[2] <= _LONGEST
    return is_short and query.dtype == torch.bfloat16 and is_suited


def plain_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Each is [batch, heads, tokens, width]."""
    # The softmax ignores what all keys share. In some models that is so large that it would drown 16-bit scores.
    key = key - key.detach().mean(2, keepdim=True)
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1).flatten(0, 1) for each in (key, value))
    bias = query.new_full([query.shape[2]] * 2, -torch.inf).triu(1)
    outputs, end = [], 0
    for queries in query.flatten(0, 1).split(_QUERIES_AT_ONCE, dim=1):
        start, end = end, end + queries.shape[1]
        scores = torch.baddbmm(bias[start:end, :end], queries, key[:, :end].mT, alpha=scale)
        outputs.append(scores.softmax(-1) @ value[:, :end])
    return torch.cat(outputs, dim=1).unflatten(0, query.shape[:2])
