"""One layer's attention in the form that every target reads, and what calibration found out about it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from uptrain.targets.solving.rotation import Rows

# Each was tuned on SmolLM2-135M at half its cache, by KL on WikiText-2's validation set and on code.
_SHRINKAGE = 0.2
_EVEN_SHARE = 0.1
FIRST_TOKEN_WEIGHT = 0.1
"""In the inputs' moments, beside all other tokens. They are the attention sink, and would be most of any estimate."""


class Projections(NamedTuple):
    """The attention's matrices, each with any bias as a last column."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor


class Statistics(NamedTuple):
    """For a change D to a head's keys or values, the loss grows by about trace(importance @ D @ inputs @ D.T)."""

    key_inputs: Tensor
    """[hidden + 1, hidden + 1]: the second moment of the input and a constant, with tokens weighted by their effect."""
    value_inputs: Tensor
    key_importance: Tensor
    """[heads, head_dim, head_dim], by query head, before the query is rotated."""
    value_importance: Tensor
    distances: Tensor
    """[heads, bins]: how a head's errors in the scores are shared out over distances."""
    first_input: Tensor = torch.zeros(0)
    """[hidden + 1]: the mean of the first tokens' inputs."""
    sink_shares: Tensor = torch.zeros(0)
    """[heads]: how much attention goes to the first token, well into a text."""


@dataclass(frozen=True)
class Attention:
    matrices: Projections
    rows: Rows
    statistics: Statistics
    layer: int = 0

    @property
    def heads(self) -> int:
        return len(self.matrices.query) // len(self.rows)

    @property
    def kv_heads(self) -> int:
        return len(self.matrices.key) // len(self.rows)

    @property
    def value_importance(self) -> Tensor:
        """With the heads' totals evened out. Principal components drop a weak head whole, which gradients underrate.

        That takes a quarter off what SmolLM2-1.7B's values lose in 2 wide heads. For keys it does harm.
        """
        importance = evened(self.statistics.value_importance)
        totals = importance.diagonal(dim1=1, dim2=2).sum(-1)[:, None, None]
        return importance * totals.rsqrt() * totals.sum() / totals.sqrt().sum()

    def with_rope_gain(self, gain: float) -> Attention:
        """Some RoPE types scale the rotating rows. With that folded into Q, they mix freely with still ones."""
        query = self.rows.scaled(self.matrices.query.unflatten(0, (self.heads, -1)), gain).flatten(0, 1)
        return replace(self, matrices=self.matrices._replace(query=query))

    def by_head(self, matrix: Tensor) -> Tensor:
        return matrix.double().unflatten(0, (-1, len(self.rows)))

    def by_query_head(self, matrix: Tensor) -> Tensor:
        return self.by_head(matrix).repeat_interleave(self.heads // self.kv_heads, dim=0)


def shrunk(inputs: Tensor) -> Tensor:
    """Directions that calibration seldom showed still count a little, so that they survive where there is room."""
    inputs = inputs.to(torch.float64, copy=True)
    variances = (inputs.diagonal() - inputs[-1].square())[:-1]
    # A few features are huge, and mostly move together. Independent noise of their size would be all that is fitted.
    usual = variances.median().clamp(min=1e-12)
    inputs.diagonal()[:-1] += _SHRINKAGE * variances.clamp(usual / 100, 2 * usual)
    return inputs


def evened(importance: Tensor) -> Tensor:
    """[heads, size, size], with part of each head's total spread over all its rows, and a little over all heads."""
    importance = importance.double()
    usual = importance.diagonal(dim1=1, dim2=2).mean(-1)
    usual = usual + 1e-4 * usual.mean() + 1e-30
    return importance.lerp(torch.eye(importance.shape[-1]).to(usual) * usual[:, None, None], _EVEN_SHARE)


class Whitening:
    """Coordinates in which the inputs are uncorrelated and of one size, so that errors are plain distances."""

    def __init__(self, inputs: Tensor, columns: int) -> None:
        self._root = torch.linalg.cholesky(shrunk(inputs)[:columns, :columns])
        # The row that reads a bias's constant input. There is none without a bias.
        self.constant = self._root[len(inputs) - 1 :]

    def __call__(self, rows: Tensor) -> Tensor:
        return rows @ self._root

    def undo(self, rows: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._root, rows, upper=False, left=False)


def principal_rows(rows: Tensor, count: int) -> Tensor:
    """Orthonormal, and spanning as much of `rows` as `count` of them can. Past the number of columns they are zero."""
    if count <= len(rows) < rows.shape[1]:
        mixes = torch.linalg.eigh(rows @ rows.T)[1].flip(1)[:, :count]
        return torch.linalg.qr(rows.T @ mixes).Q.T
    found = torch.linalg.eigh(rows.T @ rows)[1].flip(1)[:, :count].T
    return torch.cat([found, found.new_zeros(count - len(found), found.shape[1])])
