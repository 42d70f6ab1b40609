"""The solver's averages over distance, against sums taken one distance at a time."""

import pytest
import torch

from uptrain.targets.solving.attention import principal_rows
from uptrain.targets.solving.keys import Keys, Slots
from uptrain.targets.solving.rotation import Averages, Rows, distance_edges

CONTEXT, HEADS, WIDTH, COLUMNS = 150, 3, 8, 20


def turned_back(rows, frequencies, heads):
    """[distances, ..., rows, columns], by complex multiplication."""
    angles = torch.arange(CONTEXT)[:, None, None, None] * frequencies[rows.waves[rows.real], None]
    pairs, result = rows.pairs(heads) * torch.exp(-1j * angles), heads.repeat(CONTEXT, 1, 1, 1)
    result[..., rows.real, :], result[..., rows.imaginary, :] = pairs.real, pairs.imag
    return result


@pytest.mark.parametrize("seed", range(6))
def test_the_predicted_error_is_the_real_one_and_falls_with_more_room(seed):
    torch.manual_seed(seed)
    frequencies, widths = torch.rand(3, dtype=torch.float64) ** 3, distance_edges(CONTEXT).diff()
    distances = torch.rand(HEADS, len(widths), dtype=torch.float64).mul(4).softmax(-1)
    rows, heads = Rows.of(torch.arange(3), WIDTH, seed % 2), torch.randn(HEADS, WIDTH, COLUMNS, dtype=torch.float64)
    roots = torch.randn(HEADS, WIDTH, WIDTH, dtype=torch.float64)
    keys = Keys(heads, rows, roots.mT @ roots, Averages(frequencies[None], distances, CONTEXT), heads[0, :0])

    errors = []
    for ranks, still in ((1, 2), (1, 8), (2, 8), (3, 8)):
        pairs = [0, 1, 2] * ranks
        slots = Slots.of([pairs, pairs, [n // 3 for n in range(3 * ranks)]], heads)
        shared = keys.shared(slots, lambda left, still=still: principal_rows(left, still), rounds=2)
        cached = turned_back(Rows.of(slots.waves, 6 * ranks), frequencies, shared.slots[None])
        missed = (
            turned_back(rows, frequencies, heads) - shared.slot_readers @ cached - shared.still_readers @ shared.still
        )
        errors.append(
            ((roots @ missed).square().sum((2, 3)).T * (distances / widths).repeat_interleave(widths, 1)).sum()
        )
        assert shared.error == pytest.approx(errors[-1].item(), rel=1e-6, abs=1e-6)
    assert errors == sorted(errors, reverse=True) and errors[-1] < 1e-9 * errors[0]
