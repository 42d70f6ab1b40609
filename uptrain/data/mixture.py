"""Weighted mixtures of sources."""

import math
import re
from dataclasses import dataclass

from uptrain.data.identity import data_identity
from uptrain.data.sources import is_local
from uptrain.errors import UserError

_WEIGHT = r"\s*=\s*(-?[\d.]+(?:[eE][-+]?\d+)?)%?\s*"
# Whole numbers keep the interleaving exact on every machine.
_PARTS = 10**6


@dataclass(frozen=True)
class Mixture:
    weights: dict[str, int]

    @classmethod
    def of(cls, data: str) -> Mixture:
        """`web/=3,code/=1`, or a single source. Folders can have names like `year=2024`, so a real path wins."""
        *pieces, after = re.split(rf"{_WEIGHT}(?:,\s*|$)", data)
        if not pieces or is_local(data):
            return cls({data: _PARTS})
        if after:
            raise UserError(f"{after} has no weight in the mixture {data}. Write it as {after}=1.")
        sources = pieces[::2]
        try:
            weights = [float(weight) for weight in pieces[1::2]]
        except ValueError:
            weights = [0.0]
        if (
            min(weights) <= 0
            or not math.isfinite(_PARTS * sum(weights))
            or len(set(sources)) < len(sources)
            or not all(sources)
        ):
            raise UserError(f"The mixture {data} must name each source once, with a weight above 0.")
        return cls({s: max(1, round(_PARTS * w / sum(weights))) for s, w in zip(sources, weights, strict=True)})

    @property
    def sources(self) -> list[str]:
        return list(self.weights)

    def identity(self) -> str:
        """One line for each source."""
        return "\n".join(map(data_identity, self.weights))

    def counts(self, total: int) -> list[int]:
        """How many of the first `total` sequences each source supplies."""
        counts, weight_left = [], sum(self.weights.values())
        for weight in self.weights.values():
            counts.append((total * weight + weight_left // 2) // weight_left)
            total, weight_left = total - counts[-1], weight_left - weight
        return counts

    def place(self, sequence: int) -> tuple[int, int]:
        """Which source supplies this sequence, and its number among that source's."""
        before, after = self.counts(sequence), self.counts(sequence + 1)
        return next((source, count) for source, count in enumerate(before) if after[source] > count)
