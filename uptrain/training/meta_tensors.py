"""Tensors with a shape but no values, on processes that don't exist, and the memory that they would take."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage, distributed
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from uptrain.checkpoint.config import parse_config, skeleton
from uptrain.checkpoint.location import Location
from uptrain.checkpoint.reader import Checkpoint
from uptrain.families import family_of
from uptrain.families.host import RawConfig


@contextmanager
def fake_processes(count: int) -> Iterator[None]:
    """This process is the first of them, and every exchange returns at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # The import registers the backend.

    distributed.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    try:
        yield
    finally:
        distributed.destroy_process_group()


class MetaTensors(TorchDispatchMode):
    """Inside, new tensors are fake ones: on the meta device, but seen as the CPU's, which FSDP and autocast need."""

    def __init__(self) -> None:
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self.peak: int | None = None
        """The most that `held` has been, since `watch`."""

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.fake, self:
            yield

    def checkpoint(self, raw: RawConfig, source: Checkpoint | None = None) -> Checkpoint:
        """Conversion is taken to leave all but the attention as it is in `source`, unless it changes the class."""
        model, family = skeleton(parse_config(raw)), family_of(raw["model_type"])
        tied = model.get_expanded_tied_weights_keys(all_submodels=True)
        kept = source.tensors if source and source.raw_config["model_type"] == raw["model_type"] else {}
        tensors: dict[str, Callable[[], Tensor]] = {}
        for name, weight in model.named_parameters(remove_duplicate=False):
            if name in kept and f".{family.attention}." not in name and kept[name]().shape == weight.shape:
                tensors[name] = kept[name]
            elif name not in tied:
                with self.fake:
                    tensors[name] = partial(_itself, torch.empty(weight.shape, dtype=torch.bfloat16))
        return Checkpoint(Location(raw["model_type"], Path()), raw, tensors, [])

    def watch(self) -> None:
        self.peak = self.held()

    def held(self) -> int:
        """Bytes in what was made since the first `watch`. They are asked each time, since FSDP resizes storages."""
        return sum(storage.nbytes() for storage in self._made)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as operations on the local shards.
        inputs = _tensors_in((args, kwargs))
        # Positions and the like stay real, since the documents' lengths are read from them.
        if inputs and not any(isinstance(each, FakeTensor) or each.is_floating_point() for each in inputs):
            with unset_fake_temporarily():
                return operation(*args, **kwargs or {})
        if operation is torch.ops.aten.equal.default:
            return False
        # Learning rates are read from the weights' sizes.
        if operation is torch.ops.aten._local_scalar_dense.default and inputs[0].is_floating_point():
            return 1.0
        result = operation(*args, **kwargs or {})
        # Its weak references would stop `Module.to`, which peft calls, from swapping a weight.
        self.fake.fake_tensor_converter.tensor_memo.clear()
        if self.peak is not None:
            storages = [{each.untyped_storage() for each in tensors} for tensors in (_tensors_in(result), inputs)]
            if new := storages[0] - storages[1]:
                self._made |= new
                self.peak = max(self.peak, self.held())
        return result


def local_bytes(tensors: Iterable[Tensor]) -> int:
    """One process's share of them."""
    return sum((each._local_tensor if isinstance(each, DTensor) else each).nbytes for each in tensors)


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _itself(tensor: Tensor) -> Tensor:
    return tensor
