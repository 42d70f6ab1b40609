"""The basis in which rows are cached, against rounding itself."""

import pytest
import torch

from uptrain.checkpoint.rounding import rounded
from uptrain.targets.solving.balance import balanced


@pytest.mark.parametrize(("seed", "count", "kind"), [(0, 96, "fp8"), (1, 53, "fp8"), (2, 64, "q4_0"), (3, 32, "q8_0")])
def test_it_computes_the_same_and_loses_far_less_to_rounding(seed, count, kind):
    torch.manual_seed(seed)
    rows, directions = (torch.linalg.qr(torch.randn(128, count, dtype=torch.float64)).Q for _ in range(2))
    readers, inputs = directions / torch.arange(1, count + 1), torch.randn(500, 128, dtype=torch.float64)
    before, after = (rows.T, readers), balanced(rows.T, readers, readers.square().sum(0))
    torch.testing.assert_close(after[1] @ after[0], readers @ rows.T)
    assert after[0].square().mean() == pytest.approx(rows.square().mean())
    plain, even = (
        ((rounded(inputs @ r.T, kind) - inputs @ r.T) @ read.T).square().sum() for r, read in (before, after)
    )
    assert even < plain / 2.5


def test_rows_that_nothing_reads_stay_finite():
    rows, readers = balanced(torch.eye(4).double(), torch.zeros(3, 4).double(), torch.zeros(4).double())
    assert rows.isfinite().all() and not readers.any()
