"""Share K and V between the heads of each group, folding each head's correction into its Q and O."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from uptrain.checkpoint.heads import Groups, neighbours
from uptrain.targets.solving.attention import Attention, Projections, Whitening, evened, principal_rows, shrunk
from uptrain.targets.solving.balance import balanced
from uptrain.targets.solving.grouping import best_groups
from uptrain.targets.solving.keys import Keys, SharedKeys, Slots
from uptrain.targets.solving.rotation import STILL, Averages, Rows
from uptrain.targets.solving.subspace import Subspace, Unmixable

_ROUNDS = 2


@dataclass(frozen=True)
class SharedHeads:
    """One layer's attention, analysed once and then shared in any grouping."""

    attention: Attention
    frequencies: Tensor
    context: int
    mixable_keys: bool = True
    mixable_values: bool = True

    def groups(self, count: int, widen: int, seed: int | None) -> Groups:
        """Without a seed for the search, neighbours."""
        if seed is None:
            return neighbours(self.attention.kv_heads, count)
        return best_groups([*self._key_subspaces(), self._values], count, widen, np.random.default_rng(seed))

    def keys(self, group: list[int]) -> Keys:
        attention, heads = self.attention, self._query_heads(group)
        averages = Averages(self.frequencies, attention.statistics.distances[heads], self.context)
        return Keys(
            self._white_keys[heads], attention.rows, self._key_importance[heads], averages, self._whiten.constant
        )

    def shared_keys(self, group: list[int], slots: Slots, width: int) -> SharedKeys:
        return self.keys(group).shared(slots, lambda left: principal_rows(left, width - 2 * len(slots.waves)), _ROUNDS)

    def share(self, groups: Groups, rows: Rows, slots: Slots) -> Projections:
        """`rows` are the new heads', of which the first pairs are `slots`."""
        attention, (_, _, _, output) = self.attention, self.attention.matrices
        widen, inner = len(rows) // len(attention.rows), len(attention.matrices.query)
        outputs = output[:, :inner].double().unflatten(1, (attention.kv_heads, -1, len(attention.rows)))
        bias, mean = output[:, inner:].double(), self._input_mean(attention.statistics.value_inputs)
        parts = []
        for group in groups:
            values, readers = self._values.share(group, widen)
            if bias.numel():
                lost_mean = (self._values.rows[0, group] - readers @ values) @ mean
                bias = bias + torch.einsum("dhqi,hi->d", outputs[:, group], lost_mean)[:, None]
            new_outputs = torch.einsum("dhqi,hik->hqkd", outputs[:, group], readers).flatten(0, 2)
            parts.append([each.float() for each in (*self._queries_and_key(group, rows, slots), values, new_outputs)])
        query, key, value, transposed = map(torch.cat, zip(*parts, strict=True))
        return Projections(query, key, value, torch.cat([transposed.T, bias.float()], dim=1))

    def _queries_and_key(self, group: list[int], rows: Rows, slots: Slots) -> tuple[Tensor, Tensor]:
        attention, matrices = self.attention, self.attention.matrices
        queries, old_keys = attention.by_head(matrices.query)[self._query_heads(group)], self._keys[group]
        if not self.mixable_keys or (len(group) == 1 and torch.equal(rows.waves, attention.rows.waves)):
            return queries.flatten(0, 1), old_keys.mean(0)
        shared, count = self.shared_keys(group, slots, len(rows)), len(slots.waves)
        still, still_readers = balanced(
            shared.still, shared.still_readers, self.keys(group).costs(shared.still_readers)
        )
        white, readers = torch.cat([shared.slots, still]), torch.cat([shared.slot_readers, still_readers], dim=-1)
        key = self._whiten.undo(white)
        # Keys as large as the source's stay in the range that a 16-bit or 8-bit cache handled.
        usual = self._white_keys.square().sum(-1).mean().sqrt().clamp(min=1e-30)
        sizes = white.square().sum(-1)
        sizes[: 2 * count] = (sizes[:count] + sizes[count : 2 * count]).repeat(2) / 2
        scales = usual / sizes.sqrt().clamp(min=1)
        places = torch.cat([rows.real[:count], rows.imaginary[:count], (rows.waves == STILL).nonzero()[:, 0]]).argsort()
        return ((readers / scales).mT @ queries)[:, places].flatten(0, 1), (key * scales[:, None])[places]

    def _query_heads(self, group: list[int]) -> Tensor:
        return torch.arange(self.attention.heads).view(self.attention.kv_heads, -1)[group].flatten()

    def _by_kv_head(self, importance: Tensor) -> Tensor:
        return importance.unflatten(0, (self.attention.kv_heads, -1)).sum(1)

    def _input_mean(self, inputs: Tensor) -> Tensor:
        return inputs[-1, : self._keys.shape[-1]].double()

    @cached_property
    def _keys(self) -> Tensor:
        return self.attention.by_head(self.attention.matrices.key)

    @cached_property
    def _whiten(self) -> Whitening:
        return Whitening(self.attention.statistics.key_inputs, self._keys.shape[-1])

    @cached_property
    def _white_keys(self) -> Tensor:
        return self._whiten(self._keys).repeat_interleave(self.attention.heads // self.attention.kv_heads, dim=0)

    @cached_property
    def _key_importance(self) -> Tensor:
        return evened(self.attention.statistics.key_importance)

    @cached_property
    def _values(self) -> Subspace:
        attention, inputs = self.attention, self.attention.statistics.value_inputs
        rows = attention.by_head(attention.matrices.value)
        columns, flat = rows.shape[-1], rows.flatten(0, 1)
        moment = flat @ shrunk(inputs)[:columns, :columns] @ flat.T
        # An output bias can carry the values' mean, which then needs no room in the cache.
        if attention.matrices.output.shape[1] > len(attention.matrices.query):
            moment -= torch.outer(*[flat @ self._input_mean(inputs)] * 2)
        kind = Subspace if self.mixable_values else Unmixable
        return kind(rows[None], moment[None], self._by_kv_head(attention.value_importance)[None])

    def _key_subspaces(self) -> list[Subspace]:
        """To judge a grouping, each frequency is taken alone. That is far quicker than the fit itself."""
        rows, importance = self.attention.rows, self._by_kv_head(self._key_importance)
        white, constant = self._whiten(self._keys), self._whiten.constant
        white, by_row = white - white @ constant.T @ constant, importance.diagonal(dim1=1, dim2=2)
        by_pair = (by_row[:, rows.real] + by_row[:, rows.imaginary]).T[..., None, None] / 2
        parts = [
            (rows.pairs(white).transpose(0, 1)[:, :, None], by_pair.to(torch.complex128)),
            (white[None, :, rows.still], importance[None, :, rows.still][..., rows.still]),
        ]
        kind = Subspace if self.mixable_keys else Unmixable
        return [
            kind(part, part.flatten(1, 2) @ part.flatten(1, 2).mH, weights) for part, weights in parts if part.numel()
        ]
