"""RoPE as the solver sees it: which rows turn, how fast, and what that averages to over a head's distances."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

STILL = -1
"""The wave of a row that doesn't turn."""

_EXACT_DISTANCES = 32
_BIN_GROWTH = 2**0.25


def distance_edges(context: int) -> Tensor:
    """Bins of distance: single ones nearby, then ever wider ones out to the context."""
    edges = list(range(min(_EXACT_DISTANCES, context) + 1))
    while edges[-1] < context:
        edges.append(min(context, math.ceil(edges[-1] * _BIN_GROWTH)))
    return torch.tensor(edges)


@dataclass(frozen=True)
class Rows:
    """The rows of a query or key head. Each rotating pair is the real and imaginary part of one number."""

    waves: Tensor
    """For each row, an index into a list of frequencies, or STILL."""
    real: Tensor
    imaginary: Tensor

    @classmethod
    def of(cls, pair_waves: Tensor, width: int, interleaved: bool = False) -> Rows:
        """The pairs come first, side by side or as two halves."""
        numbers = torch.arange(len(pair_waves), device=pair_waves.device)
        real, imaginary = (2 * numbers, 2 * numbers + 1) if interleaved else (numbers, numbers + len(numbers))
        waves = pair_waves.new_full((width,), STILL)
        waves[real] = waves[imaginary] = pair_waves
        return cls(waves, real, imaginary)

    def __len__(self) -> int:
        return len(self.waves)

    @property
    def still(self) -> Tensor:
        return (self.waves == STILL).nonzero()[:, 0]

    def pairs(self, heads: Tensor) -> Tensor:
        """[..., rows, columns] as complex [..., pairs, columns]."""
        return torch.complex(heads[..., self.real, :], heads[..., self.imaginary, :])

    def quarter_back(self, heads: Tensor) -> Tensor:
        """Each pair times -i, and 0 in the still rows."""
        turned = torch.zeros_like(heads)
        turned[..., self.real, :] = heads[..., self.imaginary, :]
        turned[..., self.imaginary, :] = -heads[..., self.real, :]
        return turned

    def unrotated(self, heads: Tensor, angles: Tensor, factor: float) -> Tensor:
        """Undo RoPE on [heads, tokens, rows or more], given its angles, [pairs, tokens], and what it multiplied by."""
        rows = heads[..., : len(self)].mT
        by_row = torch.cat([angles, angles.new_zeros(1, angles.shape[1])])[self.waves]
        return self.scaled(by_row.cos() * rows + by_row.sin() * self.quarter_back(rows), 1 / factor).mT

    def scaled(self, heads: Tensor, factor: float) -> Tensor:
        """With the pairs' rows, and only those, multiplied."""
        factors = heads.new_ones(len(self))
        factors[self.real] = factors[self.imaginary] = factor
        return heads * factors[:, None]


class Averages:
    """Means over each head's distances d of products with R(d), which turns a key back to where its query stands."""

    def __init__(self, frequencies: Tensor, distances: Tensor, context: int) -> None:
        """`frequencies` are [regimes, waves]: some models change theirs once a text is long, and both sets count."""
        edges = distance_edges(context).to(frequencies)
        centres, widths = (edges[1:] + edges[:-1] - 1) / 2, edges.diff()
        speeds = torch.cat([frequencies, frequencies.new_zeros(len(frequencies), 1)], dim=1)  # STILL indexes this.

        def mean_turn(speed: Tensor) -> Tensor:
            """Of exp(i speed d), with d spread evenly in each bin."""
            cycles = speed[..., None] / (2 * math.pi)
            turns = torch.exp(1j * speed[..., None] * centres) * (cycles * widths).sinc() / cycles.sinc()
            return (turns.mean(0) @ distances.T.to(turns)).movedim(-1, 0)

        self.turn = mean_turn(speeds)
        """[heads, waves]"""
        apart, together = (mean_turn(speeds[:, :, None] + sign * speeds[:, None]) / 2 for sign in (-1, 1))
        self._products = (
            (together + apart).real,
            (together + apart).imag,
            (together - apart).imag,
            (apart - together).real,
        )

    def turned(self, rows: Rows, heads: Tensor, way: int = 1) -> Tensor:
        """R @ heads, or with `way` of -1 its transpose in R's place."""
        turn = self.turn[:, rows.waves, None]
        return turn.real * heads + way * turn.imag * rows.quarter_back(heads)

    def between(self, left: Rows, middle: Tensor, right: Rows, way: int = 1) -> Tensor:
        """R @ middle @ R.T, each R for its own side's rows. `way` is as above."""
        cos_cos, sin_cos, cos_sin, sin_sin = (table[:, left.waves][:, :, right.waves] for table in self._products)
        on_left = left.quarter_back(middle)
        on_right, on_both = (right.quarter_back(each.mT).mT for each in (middle, on_left))
        return cos_cos * middle + way * (sin_cos * on_left + cos_sin * on_right) + sin_sin * on_both
