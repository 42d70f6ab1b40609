"""Read tensors from a checkpoint's weight files, one at a time."""

import pickle
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from uptrain.errors import UserError, one_line

_LFS_POINTER = b"version https://git-lfs"
_OLD_PICKLE = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


class Stored(NamedTuple):
    shape: tuple[int, ...]
    is_float: bool
    """Of 16 bits or more."""
    read: Callable[[], torch.Tensor]


def stored_tensors(file: Path) -> dict[str, Stored]:
    with file.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(_LFS_POINTER):
        raise UserError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    if start.startswith(_OLD_PICKLE):
        raise UserError(
            f"{file} is in the format from before PyTorch 1.6, which torch now reads only by running it as code. "
            "If you trust it, load it yourself and save it as safetensors."
        )
    try:
        return _in_safetensors(file) if file.suffix == ".safetensors" else _in_pickle(file)
    except pickle.UnpicklingError:
        raise UserError(
            f"{file} is damaged or holds more than tensors, and uptrain never runs pickled code. "
            "If you trust it, load it yourself and save it as safetensors."
        ) from None
    except Exception as error:  # Unpickling the wrong bytes can raise anything.
        raise UserError(f"{file} is truncated or damaged ({one_line(error)}). Download or copy it again.") from None


def read_tensor(file: Path, name: str) -> torch.Tensor:
    """A view of the file's pages, which costs no memory of our own."""
    with safe_open(file, framework="pt") as stored:
        return stored.get_tensor(name)


def _in_safetensors(file: Path) -> dict[str, Stored]:
    with safe_open(file, framework="pt") as stored:
        slices = {name: stored.get_slice(name) for name in stored.keys()}  # noqa: SIM118
    return {
        name: Stored(
            tuple(part.get_shape()), part.get_dtype() in ("F16", "BF16", "F32", "F64"), partial(read_tensor, file, name)
        )
        for name, part in slices.items()
    }


def _in_pickle(file: Path) -> dict[str, Stored]:
    version = file.stat().st_mtime_ns

    def read(name: str) -> torch.Tensor:
        # A copy, because tied weights share their memory in a pickle, and safetensors refuses that.
        return _unpickled(file, version)[name].clone()

    return {
        name: Stored(tuple(tensor.shape), tensor.is_floating_point() and tensor.element_size() > 1, partial(read, name))
        for name, tensor in _unpickled(file, version).items()
    }


@lru_cache(maxsize=2)
def _unpickled(file: Path, version: int) -> dict[str, torch.Tensor]:
    content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    if not isinstance(content, dict) or not all(isinstance(value, torch.Tensor) for value in content.values()):
        raise pickle.UnpicklingError
    return content
