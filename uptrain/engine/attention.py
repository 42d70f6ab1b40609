"""Attention over packed documents.

transformers' own `sdpa` would need a mask, and so repeat K and V and lose the flash kernel. On a GPU, FlashAttention
takes the documents' boundaries in one call. Elsewhere each document gets a causal call, which needs no mask either.
"""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from uptrain.checkpoint.attention import causal_attention
from uptrain.checkpoint.config import Geometry, has_sinks
from uptrain.engine.plain_attention import is_faster, plain_attention
from uptrain.runtime.hardware import WIDEST_FLASH_HEAD

# A name with "flash" in it would make transformers take its own path to the flash-attn package.
PACKED_ATTENTION, VARLEN_ATTENTION = "uptrain_packed", "uptrain_varlen"
PACKAGE_2, PACKAGE_3 = "uptrain_package_2", "uptrain_package_3"
_MASKED_ATTENTION = "sdpa"
_KERNEL_NAMES = {
    PACKED_ATTENTION: "PyTorch, in one call for each document",
    VARLEN_ATTENTION: "PyTorch's FlashAttention, in one call for each batch",
    PACKAGE_2: "the flash-attn package, version 2",
    PACKAGE_3: "the flash-attn package, version 3",
    _MASKED_ATTENTION: "PyTorch's sdpa with a mask, which the position bias needs",
}
# Not cuDNN, which builds a new kernel for every length of document.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# torch 2.11 takes grouped heads without being told, and has no such argument.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class _Documents:
    """In a bare list or a dataclass, the lengths would make torch.compile start again for each batch."""

    def __init__(self, positions: Tensor) -> None:
        self.lengths, self.positions = document_lengths(positions), positions

    @cached_property
    def has_jumps(self) -> bool:
        return bool((self.positions.diff() > 1).any())

    @cached_property
    def boundaries(self) -> Tensor:
        """Kept for the other layers, since each copy to a GPU waits for its queue to empty."""
        return self.positions.new_tensor(list(accumulate(self.lengths, initial=0)), dtype=torch.int32)


def document_lengths(positions: Tensor) -> list[int]:
    starts = (positions == 0).nonzero()[:, 0]
    return starts.diff(append=starts.new_tensor([len(positions)])).tolist()


def best_attention(device: torch.device, dtype: torch.dtype, config: PreTrainedConfig) -> str:
    """Its name for transformers."""
    if config.is_encoder_decoder:
        return _MASKED_ATTENTION
    is_wide = Geometry.of(config).head_dim > WIDEST_FLASH_HEAD
    if device.type != "cuda" or dtype != torch.bfloat16 or has_sinks(config) or is_wide:
        return PACKED_ATTENTION
    if is_flash_attn_3_available() and torch.cuda.get_device_capability(device)[0] == 9:
        return PACKAGE_3
    return PACKAGE_2 if is_flash_attn_2_available() else VARLEN_ATTENTION


def kernel_name(config: PreTrainedConfig) -> str:
    """Of a model that the engine has loaded."""
    return _KERNEL_NAMES[config._attn_implementation]


def boundary_arguments(positions: Tensor, attention: str) -> dict[str, Any]:
    """What the model must pass on to its attention, to keep the documents apart."""
    return {"documents": _Documents(positions)} if attention in _KERNELS else {}


def _for_each_document(
    heads: list[Tensor], documents: _Documents, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    # Neighbours of one length, such as lone first tokens, are the rows of one call.
    runs = [(length, len(list(same))) for length, same in groupby(documents.lengths)]
    sizes, outputs = [length * count for length, count in runs], []
    pieces = (each.split(sizes, dim=1) for each in heads)
    with sdpa_kernel(_BACKENDS):
        for (length, count), places, *run in zip(runs, documents.positions.split(sizes), *pieces, strict=True):
            q, k, v = (each.unflatten(1, (count, length)).transpose(0, 1) for each in run)
            # Only a window that a conversion added is shorter than a jump.
            jumping = places.view(count, length) if window and sinks is not None and documents.has_jumps else None
            is_plain = sinks is None and length <= (window or length) and is_faster(q)
            output = (
                plain_attention(q, k, v, scale)
                if is_plain
                else causal_attention(q, k, v, scale, window, sinks, jumping)
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def _in_one_call(
    package: str | None, heads: list[Tensor], documents: _Documents, scale: float, window: int | None, sinks: None
) -> Tensor:
    # The kernels take one width for all three, in eights.
    width = -(-max(each.shape[-1] for each in heads) // 8) * 8
    rows = [each.transpose(0, 1) for each in heads]
    q, k, v = (functional.pad(r, (0, width - r.shape[-1])) if r.shape[-1] < width else r.contiguous() for r in rows)
    boundaries, longest = documents.boundaries, max(documents.lengths)
    arguments = q, k, v, boundaries, boundaries, longest, longest
    reach = window - 1 if window else -1, 0  # Before and after the token itself.
    if package:
        output = import_module(package).flash_attn_varlen_func(
            *arguments, softmax_scale=scale, causal=True, window_size=reach
        )
    else:
        with sdpa_kernel(_BACKENDS):
            output = varlen_attn(*arguments, scale=scale, window_size=reach, **_GROUPED)
    return output[..., : heads[2].shape[-1]]


def _as_attention(kernel: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, None]]:
    """A kernel takes Q, K and V as [heads, tokens, width], and returns [tokens, heads, width]."""

    @torch.compiler.disable
    def attention(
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
        # Rotated heads are float32 even in mixed precision.
        heads = [each.squeeze(0).to(value.dtype) for each in (query, key, value)]
        return kernel(heads, documents, scaling or query.shape[-1] ** -0.5, sliding_window, s_aux)[None], None

    return attention


_KERNELS: dict[str, Callable[..., Tensor]] = {
    PACKED_ATTENTION: _for_each_document,
    VARLEN_ATTENTION: partial(_in_one_call, None),
    PACKAGE_2: partial(_in_one_call, "flash_attn"),
    PACKAGE_3: partial(_in_one_call, "flash_attn_interface"),
}
for _name, _kernel in _KERNELS.items():
    AttentionInterface.register(_name, _as_attention(_kernel))
