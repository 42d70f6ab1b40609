"""The three ways of merging heads in Ainslie et al. 2023. None needs any data."""

import zlib
from functools import partial

import torch
from torch import Tensor

from uptrain.checkpoint.config import Geometry
from uptrain.checkpoint.reader import Checkpoint
from uptrain.families import BLOCKS, Family
from uptrain.families.host import LazyTensors
from uptrain.settings import ConvertSettings


def pooled_tensors(source: Checkpoint, family: Family, settings: ConvertSettings) -> LazyTensors:
    """Replacements for the source's K and V weights and biases."""
    geometry = Geometry.of(source.config)

    def pooled(name: str) -> Tensor:
        heads = source.tensors[name]().unflatten(0, (settings.groups, -1, geometry.head_dim))
        if settings.method == "first" or heads.shape[1] == 1:
            merged = heads[:, 0]
        elif settings.method == "mean":
            merged = heads.float().mean(dim=1)
        elif name.endswith(".bias"):
            merged = torch.zeros(heads[:, 0].shape)
        else:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), settings.seed))
            merged = torch.randn(heads[:, 0].shape, generator=generator) * source.config.initializer_range
        return merged.flatten(0, 1).to(heads.dtype)

    names = [
        f"{BLOCKS}.{layer}.{projection}.{kind}"
        for layer in range(geometry.layers)
        for projection in (family.key, family.value)
        for kind in ("weight", "bias")
    ]
    return {name: partial(pooled, name) for name in names if name in source.tensors}
