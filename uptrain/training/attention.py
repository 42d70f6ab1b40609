"""Attention over packed documents.

Given a mask, transformers' own `sdpa` repeats K and V and loses the flash kernel. One causal call for each
document needs no mask, so PyTorch's FlashAttention runs on grouped heads as they are.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

PACKED_ATTENTION = "uptrain_packed"


def document_lengths(positions: Tensor) -> list[int]:
    starts = (positions == 0).nonzero()[:, 0]
    return starts.diff(append=starts.new_tensor([len(positions)])).tolist()


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    document_lengths: list[int],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    outputs = []
    for q, k, v in zip(*(heads.split(document_lengths, dim=2) for heads in (query, key, value)), strict=True):
        mask, length = None, q.shape[2]
        if sliding_window and length > sliding_window:
            mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - sliding_window)
        output = functional.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, is_causal=mask is None, scale=scaling, enable_gqa=True
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
