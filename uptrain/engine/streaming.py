"""Leave a block's frozen matrices on disk, and read them whenever it runs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

Readers = dict[tuple[nn.Module, str], Callable[[], Tensor]]
"""For each module and the name of its weight, what reads that weight ready for use."""


def stream(block: nn.Module, readers: Readers) -> None:
    if not readers:
        return
    placeholders = {}
    for owner, kind in readers:
        weight = getattr(owner, kind)
        placeholders[owner, kind] = nn.Parameter(weight.new_zeros(()).expand_as(weight), requires_grad=False)
    forward = block.forward

    def release() -> None:
        for (owner, kind), placeholder in placeholders.items():
            setattr(owner, kind, placeholder)

    def with_weights(*arguments: Any, **options: Any) -> Any:
        for (owner, kind), read in readers.items():
            weight = nn.Parameter(read(), requires_grad=False)
            weight.read_again = read  # type: ignore[attr-defined]
            setattr(owner, kind, weight)
        try:
            return forward(*arguments, **options)
        finally:
            release()

    release()
    block.forward = with_weights


def reading_again() -> saved_tensors_hooks:
    """Around a forward pass, so that it keeps no streamed weight for the backward pass."""
    return saved_tensors_hooks(_how_to_get, lambda get: get())


def _how_to_get(saved: Tensor) -> Callable[[], Tensor]:
    whole = saved if saved._base is None else saved._base
    if (read := getattr(whole, "read_again", None)) is None:
        return saved.detach().detach
    shape, strides, offset = saved.shape, saved.stride(), saved.storage_offset() - whole.storage_offset()

    def get() -> Tensor:
        weight = read()
        return weight.as_strided(shape, strides, weight.storage_offset() + offset)

    return get
