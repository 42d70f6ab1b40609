"""Attention over packed documents.

The flash-attn package takes the documents' boundaries. Without it, transformers' own `sdpa` would need a mask, and
so repeat K and V and lose the flash kernel. One causal call for each document needs neither.
"""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, PreTrainedConfig
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from uptrain.checkpoint.attention import equally_wide
from uptrain.checkpoint.config import Geometry
from uptrain.runtime.hardware import WIDEST_FLASH_HEAD

PACKED_ATTENTION = "uptrain_packed"
_MASKED_ATTENTION = "sdpa"
# Not cuDNN, which builds a new kernel for every length of document.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Documents:
    """In a bare list or a dataclass, the lengths would make torch.compile start again for each batch."""

    def __init__(self, positions: Tensor) -> None:
        self.lengths = document_lengths(positions)


def document_lengths(positions: Tensor) -> list[int]:
    starts = (positions == 0).nonzero()[:, 0]
    return starts.diff(append=starts.new_tensor([len(positions)])).tolist()


def best_attention(device: torch.device, dtype: torch.dtype, config: PreTrainedConfig) -> str:
    """Its name for transformers."""
    if config.is_encoder_decoder:
        return _MASKED_ATTENTION
    if device.type == "cuda" and dtype == torch.bfloat16 and Geometry.of(config).head_dim <= WIDEST_FLASH_HEAD:
        if is_flash_attn_3_available() and torch.cuda.get_device_capability(device)[0] == 9:
            return "flash_attention_3"
        if is_flash_attn_2_available():
            return "flash_attention_2"
    return PACKED_ATTENTION


def kernel_name(device: torch.device, dtype: torch.dtype, config: PreTrainedConfig) -> str:
    """The kernel that runs. PyTorch is asked which of its own it picks for heads of this shape."""
    attention, geometry = best_attention(device, dtype, config), Geometry.of(config)
    if attention == _MASKED_ATTENTION:
        return "PyTorch's sdpa with a mask, which the position bias needs"
    if attention != PACKED_ATTENTION:
        return f"the flash-attn package ({attention})"
    query, key = (
        torch.zeros(1, heads, 16, geometry.head_dim, dtype=dtype, device=device, requires_grad=True)
        for heads in (geometry.heads, geometry.kv_heads)
    )
    with sdpa_kernel(_BACKENDS):
        choice = torch._fused_sdp_choice(query, key, key, is_causal=True, enable_gqa=True)
    return f"PyTorch's {SDPBackend(choice).name.lower()} kernel"


def boundary_arguments(positions: Tensor, attention: str) -> dict[str, Any]:
    """What the model must pass on to its attention, to keep the documents apart."""
    documents = _Documents(positions)
    if attention == PACKED_ATTENTION:
        return {"documents": documents}
    boundaries, longest = positions.new_tensor([0, *documents.lengths]).cumsum(0).int(), max(documents.lengths)
    return {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries, "max_length_q": longest, "max_length_k": longest}


@torch.compiler.disable
def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    documents: _Documents | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    documents = documents or _Documents(others["position_ids"][0])  # StableLM passes on nothing else.
    outputs, width = [], value.shape[-1]
    query, key, value = equally_wide(query, key, value)
    # Neighbours of one length, such as lone first tokens, are the rows of one call.
    runs = [(length, len(list(same))) for length, same in groupby(documents.lengths)]
    sizes = [length * count for length, count in runs]
    # Rotated heads are float32 even in mixed precision, and one cast is cheaper than one for each document.
    pieces = (heads[0].to(value.dtype).split(sizes, dim=1) for heads in (query, key, value))
    with sdpa_kernel(_BACKENDS):
        for (length, count), *heads in zip(runs, *pieces, strict=True):
            q, k, v = (each.unflatten(1, (count, length)).transpose(0, 1) for each in heads)
            mask = None
            if sliding_window and length > sliding_window:
                mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - sliding_window)
            output = functional.scaled_dot_product_attention(
                q, k, v, attn_mask=mask, is_causal=mask is None, scale=scaling, enable_gqa=True
            )
            outputs.append(output[..., :width].transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None], None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
