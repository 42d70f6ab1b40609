"""Choose which heads share."""

from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from uptrain.checkpoint.heads import Groups, neighbours
from uptrain.targets.solving.subspace import Subspace

_RESTARTS = 16


def best_groups(subspaces: list[Subspace], count: int, widen: int, random: np.random.Generator) -> Groups:
    """Search on what each pair of heads loses by sharing, which is cheap; then pick by the exact loss."""
    heads = subspaces[0].heads
    if count == 1 or heads == count * widen:
        return neighbours(heads, count)
    pair_loss = np.zeros((heads, heads))
    for a, b in combinations(range(heads), 2):
        pair_loss[a, b] = pair_loss[b, a] = sum(subspace.loss([a, b], 1) for subspace in subspaces)

    candidates = [neighbours(heads, count)]
    for _ in range(_RESTARTS):
        labels = _swapped_until_best(random.permutation(heads) % count, pair_loss)
        candidates.append(sorted(np.flatnonzero(labels == label).tolist() for label in range(count)))
    distinct = {tuple(group) for groups in candidates for group in groups}
    exact = {group: sum(subspace.loss(list(group), widen) for subspace in subspaces) for group in distinct}
    return min(candidates, key=lambda groups: sum(exact[tuple(group)] for group in groups))


def _swapped_until_best(labels: NDArray[np.int64], pair_loss: NDArray[np.float64]) -> NDArray[np.int64]:
    while True:
        together = labels[:, None] == labels
        loss_beside = pair_loss @ together  # [a, b]: what head a loses with the members of b's group.
        moving = loss_beside - pair_loss - loss_beside.diagonal()[:, None]
        change = np.where(together, 0, moving + moving.T)
        a, b = np.unravel_index(change.argmin(), change.shape)
        if not change[a, b] < -1e-12 * np.abs(pair_loss).max():
            return labels
        labels[[a, b]] = labels[[b, a]]
