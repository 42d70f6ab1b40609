"""The parts of a family's attention that have a layout of their own: fused projections, norms and slopes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from uptrain.checkpoint.config import Geometry
from uptrain.families import Family
from uptrain.families.host import LazyTensors

Groups = list[list[int]]


def neighbours(heads: int, count: int) -> Groups:
    return torch.arange(heads).view(count, -1).tolist()


def within(tensors: LazyTensors, module: str) -> LazyTensors:
    return {name.removeprefix(f"{module}."): read for name, read in tensors.items() if name.startswith(f"{module}.")}


def qkv_rows(geometry: Geometry) -> list[int]:
    return [heads * geometry.head_dim for heads in (geometry.heads, geometry.kv_heads, geometry.kv_heads)]


def unfused(tensors: LazyTensors, family: Family, geometry: Geometry) -> LazyTensors:
    """Q, K and V as tensors of their own, for a family that stores them as one."""

    def rows(name: str, part: int) -> Tensor:
        return tensors[name]().split(qkv_rows(geometry))[part]

    return {
        name.replace(family.fused, projection): partial(rows, name, part)
        for name in tensors
        if family.fused and f"{family.fused}." in name
        for part, projection in enumerate(family.projections[:3])
    }


def fused(tensors: LazyTensors, family: Family) -> LazyTensors:
    """The inverse of `unfused`."""

    def joined(query: str) -> Tensor:
        return torch.cat([tensors[query.replace(family.query, projection)]() for projection in family.projections[:3]])

    return {
        name.replace(family.query, family.fused): partial(joined, name)
        for name in tensors
        if family.fused and f"{family.query}." in name
    }


def regrouped_by_head(
    block: LazyTensors,
    family: Family,
    geometry: Geometry,
    groups: Groups,
    merge: Callable[[Tensor], Tensor] = lambda heads: heads.mean(0),
) -> dict[str, Tensor]:
    """A block's norms and slopes, named within it: the queries' follow their heads, and the keys' are merged."""
    per_kv_head = geometry.heads // geometry.kv_heads
    queries = [[head * per_kv_head + n] for group in groups for head in group for n in range(per_kv_head)]
    regrouped: dict[str, Tensor] = {}
    if family.slopes and (slopes := block.get(family.slopes)):
        regrouped[family.slopes] = slopes()[torch.tensor(queries)[:, 0]]
    if not family.norms:
        return regrouped
    for norm, heads, sets in zip(family.norms, (geometry.heads, geometry.kv_heads), (queries, groups), strict=True):
        one_each = [f"{norm}.norms.{head}.weight" for head in range(heads)]
        names = [name for name in (*one_each, f"{norm}.weight") if name in block]
        stored = [block[name]() for name in names]
        if sum(tensor.numel() for tensor in stored) != heads * geometry.head_dim:
            continue  # There is no norm, or one weight serves all the heads.
        by_head = torch.stack(stored).view(heads, -1).float()
        merged = torch.stack([merge(by_head[members]) for members in sets]).to(stored[0].dtype)
        if len(stored) > 1:
            regrouped |= {name: weight.clone() for name, weight in zip(names, merged, strict=False)}
        else:
            regrouped[names[0]] = merged.view(-1, *stored[0].shape[1:])
    return regrouped
