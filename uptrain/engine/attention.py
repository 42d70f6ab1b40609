"""Attention over packed documents.

The flash-attn package takes the documents' boundaries. Without it, transformers' own `sdpa` would need a mask, and
so repeat K and V and lose the flash kernel. One causal call for each document needs neither.
"""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, PreTrainedConfig
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from uptrain.checkpoint.attention import causal_attention
from uptrain.checkpoint.config import Geometry
from uptrain.runtime.hardware import WIDEST_FLASH_HEAD

PACKED_ATTENTION = "uptrain_packed"
_MASKED_ATTENTION = "sdpa"
# Not cuDNN, which builds a new kernel for every length of document.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Documents:
    """In a bare list or a dataclass, the lengths would make torch.compile start again for each batch."""

    def __init__(self, positions: Tensor) -> None:
        self.lengths, self._positions = document_lengths(positions), positions
        self._by_window: dict[int | None, list[int]] = {None: self.lengths}

    def seen_through(self, window: int | None) -> list[int]:
        """A kernel's window counts tokens, so a jump in the positions that is as long has to be a boundary."""
        if window not in self._by_window:
            gaps = self._positions.diff(prepend=self._positions[:1])
            self._by_window[window] = document_lengths(self._positions.masked_fill(gaps >= (window or 0), 0))
        return self._by_window[window]


def document_lengths(positions: Tensor) -> list[int]:
    starts = (positions == 0).nonzero()[:, 0]
    return starts.diff(append=starts.new_tensor([len(positions)])).tolist()


def best_attention(device: torch.device, dtype: torch.dtype, config: PreTrainedConfig) -> str:
    """Its name for transformers."""
    if config.is_encoder_decoder:
        return _MASKED_ATTENTION
    if config.model_type == "granite_swa":  # Few builds of the flash-attn package know sinks.
        return PACKED_ATTENTION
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
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    documents = documents or _Documents(others["position_ids"][0])  # StableLM passes on nothing else.
    outputs = []
    # Neighbours of one length, such as lone first tokens, are the rows of one call.
    runs = [(length, len(list(same))) for length, same in groupby(documents.seen_through(sliding_window))]
    sizes = [length * count for length, count in runs]
    # Rotated heads are float32 even in mixed precision, and one cast is cheaper than one for each document.
    pieces = (heads[0].to(value.dtype).split(sizes, dim=1) for heads in (query, key, value))
    with sdpa_kernel(_BACKENDS):
        for (length, count), *heads in zip(runs, *pieces, strict=True):
            q, k, v = (each.unflatten(1, (count, length)).transpose(0, 1) for each in heads)
            outputs.append(causal_attention(q, k, v, scaling, sliding_window, s_aux).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None], None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
