"""A mixture's experts are stored one by one, which servers expect, but transformers runs them as stacked tensors."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

from uptrain.families.host import LazyTensors

ROUNDED_EXPERTS = "uptrain_bfloat16"
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_STACKED = re.compile(rf"(.*\.experts)\.({'|'.join(_PARTS)})")


def stored_parts(name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The names and shapes that one of a model's tensors is stored as, in order."""
    if not (match := _STACKED.fullmatch(name)):
        return {name: shape}
    parts, (experts, rows, columns) = _PARTS[match[2]], shape
    return {f"{match[1]}.{n}.{part}.weight": (rows // len(parts), columns) for n in range(experts) for part in parts}


def as_stored(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    parts = stored_parts(name, tuple(tensor.shape))
    if name in parts:
        yield name, tensor
        return
    # Copies, because safetensors refuses tensors that share their memory.
    yield from zip(parts, map(torch.clone, tensor.flatten(0, 1).chunk(len(parts))), strict=True)


def stacked(stored: LazyTensors, shapes: dict[str, tuple[int, ...]]) -> LazyTensors:
    """Those of the model's tensors that are among the stored ones, whole or in parts."""

    def stack(name: str) -> Tensor:
        return torch.cat([stored[part]() for part in stored_parts(name, shapes[name])]).view(shapes[name])

    return {
        name: stored.get(name) or partial(stack, name)
        for name, shape in shapes.items()
        if name in stored or all(part in stored for part in stored_parts(name, shape))
    }


def is_experts(module: nn.Module) -> bool:
    return {name for name, _ in module.named_parameters(recurse=False)} == _PARTS.keys()


class _Rounded:
    """Autocast leaves grouped products alone, so they would run in the float32 of the master weights."""

    def __init__(self, experts: nn.Module) -> None:
        self._experts = experts

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._experts, name)
        return found.bfloat16() if name in _PARTS else found


def _in_bfloat16(experts: nn.Module, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return grouped_mm_experts_forward(_Rounded(experts), hidden.bfloat16(), top_k_index, top_k_weights)


ExpertsInterface.register(ROUNDED_EXPERTS, _in_bfloat16)
