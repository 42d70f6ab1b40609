"""The three ways of merging heads in Ainslie et al. 2023. None needs any data."""

import zlib
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from uptrain.checkpoint.config import Geometry
from uptrain.checkpoint.heads import neighbours, regrouped_by_head, unfused, within
from uptrain.checkpoint.reader import Checkpoint
from uptrain.families import Family
from uptrain.families.host import LazyTensors
from uptrain.settings import ConvertSettings


def pooled_tensors(source: Checkpoint, family: Family, count: int, settings: ConvertSettings) -> LazyTensors:
    """Replacements for the source's K and V weights and biases, and for their norms."""
    geometry = Geometry.of(source.config)
    separate = unfused(source.tensors, family, geometry)
    tensors = source.tensors | separate
    spread = getattr(source.config, "initializer_range", source.config.hidden_size**-0.5)

    def pooled(name: str) -> Tensor:
        heads = tensors[name]().unflatten(0, (count, -1, geometry.head_dim))
        if settings.method == "first" or heads.shape[1] == 1:
            merged = heads[:, 0]
        elif settings.method == "mean":
            merged = heads.float().mean(dim=1)
        elif name.endswith(".bias"):
            merged = torch.zeros(heads[:, 0].shape)
        else:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), settings.seed))
            merged = torch.randn(heads[:, 0].shape, generator=generator) * spread
        return merged.flatten(0, 1).to(heads.dtype)

    blocks = [f"{family.blocks}.{layer}" for layer in range(geometry.layers)]
    names = [
        f"{block}.{projection}.{kind}"
        for block in blocks
        for attention in family.attentions
        for projection in (attention.key, attention.value)
        for kind in ("weight", "bias")
    ]
    replacements = separate | {name: partial(pooled, name) for name in names if name in tensors}
    merge = itemgetter(0) if settings.method == "first" else partial(torch.mean, dim=0)
    groups = neighbours(geometry.kv_heads, count)
    for block in blocks:
        norms = regrouped_by_head(within(tensors, block), family, geometry, groups, merge)
        replacements |= {f"{block}.{name}": norm.clone for name, norm in norms.items()}
    return replacements
