"""Fit the keys of all the heads that share a cache with a few rotating slots and some still rows.

At distance d a head's query meets R(d) K x. In its place come M R'(d) Z x + B A x, where the slots Z and the still
rows A are cached, and the head's own readers M and B fold into its query. Most of a key needs no rotation: over the
distances that a head uses, a slow frequency hardly turns, and a fast one averages out. Each of M, B, Z and A is linear
least squares or principal components given the others, so they are solved in turn. All rows here are whitened.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from uptrain.targets.solving.rotation import Averages, Rows

# Without it, readers get large terms that cancel, which 16 bits can't hold. A tenth of this is slightly worse.
_READER_RIDGE = 1e-3
_SLOT_DAMPING = 1e-2
_SLOT_UPDATES_PER_ROUND = 4
# How much of the keys the still rows are taken to span, before there are any. At 1, slow slots waste still rows.
_STILL_SHARE_AT_FIRST = 0.7


class Slots(NamedTuple):
    """For each rotating pair of the cache."""

    waves: Tensor
    """How fast it turns."""
    pairs: Tensor
    """Which of the source's pairs it starts from."""
    ranks: Tensor
    """Which of that pair's principal components over the heads."""

    @classmethod
    def of(cls, lists: list[list[int]], beside: Tensor) -> Slots:
        return cls(*torch.tensor(lists, dtype=torch.long, device=beside.device))


@dataclass(frozen=True)
class SharedKeys:
    slots: Tensor
    """[2 * pairs, columns]: the real parts, then the imaginary ones."""
    still: Tensor
    """[count, columns], orthonormal."""
    slot_readers: Tensor
    """[heads, head_dim, 2 * pairs]"""
    still_readers: Tensor
    error: float
    """The loss that the statistics predict."""


class Keys:
    def __init__(self, keys: Tensor, rows: Rows, importance: Tensor, averages: Averages, constant: Tensor) -> None:
        """`keys` are [query heads, head_dim, columns]. `constant` is that of `Whitening`."""
        self.keys, self.rows, self.importance, self.averages = keys, rows, importance, averages
        self._constant = constant
        self._mean_keys = averages.turned(rows, keys)

    def components(self) -> tuple[Tensor, Tensor]:
        """For each of the source's pairs, what each further slot would save, and that slot's complex row."""
        rows = self.rows
        by_row = self.importance.diagonal(dim1=1, dim2=2)
        turning = 1 - self.averages.turn[:, rows.waves[rows.real]].abs().square()
        weights = ((by_row[:, rows.real] + by_row[:, rows.imaginary]) * turning.clamp(min=1e-6)).sqrt()
        weighted = (rows.pairs(self.keys) * weights[..., None]).transpose(0, 1)
        savings, mixes = torch.linalg.eigh(weighted @ weighted.mH)
        return savings.flip(-1), mixes.flip(-1).mH @ weighted

    def shared(self, plan: Slots, choose_still: Callable[[Tensor], Tensor], rounds: int) -> SharedKeys:
        """`choose_still` is given what the slots leave, weighted by importance, and returns orthonormal rows."""
        layout = Rows.of(plan.waves, 2 * len(plan.waves))
        start = self.components()[1][plan.pairs, plan.ranks.clamp(max=len(self.keys) - 1)]
        slots = self._normalised(torch.cat([start.real, start.imag]))
        readers = self._readers(layout, slots, None)
        readers[:, self.rows.still] = 0  # Or the still rows would have to undo what the slots lend to these.
        weigh = torch.linalg.cholesky(self.importance).mT
        for _ in range(rounds):
            left = (weigh @ self._left_by(layout, slots, readers)).flatten(0, 1)
            still = choose_still(self._varying(left))
            # The softmax ignores a constant, so that much of every key comes free.
            spanned = torch.cat([self._varying(still), self._constant])
            readers = self._readers(layout, slots, spanned)
            for _ in range(_SLOT_UPDATES_PER_ROUND * bool(len(slots))):
                slots = self._better_slots(layout, slots, readers, spanned)
                readers = self._readers(layout, slots, spanned)
        still_readers = self._left_by(layout, slots, readers) @ spanned.T
        error = self._error(layout, slots, readers, still_readers)
        return SharedKeys(slots, spanned[: len(still)], readers, still_readers[..., : len(still)], error)

    def costs(self, readers: Tensor) -> Tensor:
        """Of losing each of the orthonormal rows that these read."""
        return (readers * (self.importance @ readers)).sum((0, 1))

    def _varying(self, rows: Tensor) -> Tensor:
        return rows - rows @ self._constant.T @ self._constant

    def _normalised(self, slots: Tensor) -> Tensor:
        squares = self._varying(slots).square().sum(1, keepdim=True) + 1e-6 * slots.square().sum(1, keepdim=True)
        return slots * ((squares + squares.roll(len(slots) // 2, 0)) / 2).clamp(min=1e-200).rsqrt()

    def _left_by(self, layout: Rows, slots: Tensor, readers: Tensor) -> Tensor:
        """The mean over distances of what the slots miss."""
        return self._mean_keys - self.averages.turned(layout, readers.mT, -1).mT @ slots

    def _readers(self, layout: Rows, slots: Tensor, still: Tensor | None) -> Tensor:
        averages, overlaps, products = self.averages, slots @ slots.T, self.keys @ slots.T
        moment, wanted = averages.between(layout, overlaps, layout), averages.between(self.rows, products, layout)
        if still is None:
            moment -= _STILL_SHARE_AT_FIRST * averages.turned(layout, averages.turned(layout, overlaps).mT)
            wanted -= _STILL_SHARE_AT_FIRST * averages.turned(layout, averages.turned(self.rows, products).mT).mT
        else:
            in_still = averages.turned(layout, slots @ still.T)
            moment -= in_still @ in_still.mT
            wanted -= averages.turned(self.rows, self.keys @ still.T) @ in_still.mT
        # The ridge pulls towards readers that are exact where nothing has been dropped, so it costs nothing there.
        identity = torch.eye(len(slots)).to(slots)
        prior = torch.linalg.solve(
            _at_one_speed(layout, overlaps, layout) + 1e-9 * identity,
            _at_one_speed(self.rows, products, layout).flatten(0, 1),
            left=False,
        ).view_as(wanted)
        return torch.linalg.solve(moment + _READER_RIDGE * identity, (wanted + _READER_RIDGE * prior).mT).mT

    def _better_slots(self, layout: Rows, slots: Tensor, readers: Tensor, still: Tensor) -> Tensor:
        """Within the still rows' span a slot has only to supply what varies with distance, so that is solved apart."""
        averages, weighted = self.averages, readers.mT @ self.importance
        moment = averages.between(layout, weighted @ readers, layout, -1).sum(0)
        wanted = torch.einsum("hsi,hic->sc", averages.between(layout, weighted, self.rows, -1), self.keys)
        mean_readers = averages.turned(layout, readers.mT, -1)
        weighted_means = mean_readers @ self.importance
        mean_moment = (weighted_means @ mean_readers.mT).sum(0)
        mean_wanted = torch.einsum("hsi,hic->sc", weighted_means, self._mean_keys)
        damping = _SLOT_DAMPING * torch.diag(moment.diagonal() + 1e-6 * moment.diagonal().mean() + 1e-200)
        outside = torch.linalg.solve(moment + damping, wanted + damping @ slots)
        inside = torch.linalg.solve(moment - mean_moment + damping, wanted - mean_wanted + damping @ slots)
        return self._normalised(outside + (inside - outside) @ still.T @ still)

    def _error(self, layout: Rows, slots: Tensor, readers: Tensor, still_readers: Tensor) -> float:
        between, keys = self.averages.between, self.keys
        squares = between(self.rows, keys @ keys.mT, self.rows) - still_readers @ still_readers.mT
        squares += readers @ between(layout, slots @ slots.T, layout) @ readers.mT
        squares -= 2 * between(self.rows, keys @ slots.T, layout) @ readers.mT
        return (self.importance * squares).sum().item()


def _at_one_speed(left: Rows, middle: Tensor, right: Rows) -> Tensor:
    """The part of a matrix that commutes with the rotation: complex factors between pairs of the same wave."""
    turned = right.quarter_back(left.quarter_back(middle).mT).mT
    return (middle + turned) / 2 * (left.waves[:, None] == right.waves)
