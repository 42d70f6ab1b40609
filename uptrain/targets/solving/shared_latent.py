"""One set of principal components for all heads' values and the still part of their keys."""

import torch
from torch import Tensor
from torch.nn import functional

from uptrain.targets.solving.attention import Attention, Projections, Whitening, evened, principal_rows
from uptrain.targets.solving.balance import balanced
from uptrain.targets.solving.keys import Keys, Slots
from uptrain.targets.solving.rotation import Averages, Rows

_ROUNDS = 2


class SharedLatent:
    def __init__(self, attention: Attention, frequencies: Tensor, context: int) -> None:
        """The attention has no biases."""
        self.attention, self.frequencies, statistics = attention, frequencies, attention.statistics
        self._whiten = Whitening((statistics.key_inputs + statistics.value_inputs) / 2, attention.matrices.key.shape[1])
        keys = self._whiten(attention.by_query_head(attention.matrices.key))
        averages = Averages(frequencies, statistics.distances, context)
        self.keys = Keys(keys, attention.rows, evened(statistics.key_importance), averages, self._whiten.constant)

    def share(self, slots: Slots, rank: int, still_width: int, value_width: int) -> Projections:
        """Q, the cached rows (the latent, then the slots), the latent's readers, and O. Heads are padded with zeros."""
        attention, (query, _, value, output) = self.attention, self.attention.matrices
        values = self._whiten(attention.by_query_head(value))
        weighted = (torch.linalg.cholesky(attention.value_importance).mT @ values).flatten(0, 1)
        keys = self.keys.shared(slots, lambda left: principal_rows(torch.cat([left, weighted]), rank), _ROUNDS)
        # Least squares shrinks what it can't explain, and later layers do better with part of the size restored.
        kept, whole = (rows.view(attention.heads, -1).norm(dim=1) for rows in (weighted @ keys.still.T, weighted))
        value_readers = values @ keys.still.T * (whole / kept.clamp(min=1e-200)).clamp(max=2)[:, None, None]

        readers = torch.cat([_padded(keys.still_readers, still_width), _padded(value_readers, value_width)], dim=1)
        costs = self.keys.costs(keys.still_readers) + (weighted @ keys.still.T).square().sum(0)
        latent, readers = balanced(keys.still, readers, costs)

        layout = Rows.of(slots.waves, 2 * len(slots.waves), interleaved=True)
        order, queries = torch.cat([layout.real, layout.imaginary]).argsort(), attention.by_head(query)
        new_query = torch.cat([_padded(queries, still_width), keys.slot_readers.mT[:, order] @ queries], dim=1)
        cached = self._whiten.undo(torch.cat([latent, keys.slots[order]]))
        new_output = _padded(attention.by_head(output.T), value_width).flatten(0, 1).T
        return Projections(
            *(each.float() for each in (new_query.flatten(0, 1), cached, readers.flatten(0, 1), new_output))
        )


def _padded(heads: Tensor, width: int) -> Tensor:
    return functional.pad(heads, (0, 0, 0, width - heads.shape[1]))
