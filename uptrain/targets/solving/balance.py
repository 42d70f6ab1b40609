"""Choose the basis in which rows are cached, so that rounding the cache costs least.

Rounding adds noise to each cached number in proportion to its size. Principal components put nearly all that matters
into a few of them, whose noise nothing averages out. The best basis shares each component's weight evenly between the
row and its readers, and then spreads every component over all the rows (Mullis and Roberts 1976). That takes FP8's
cost in SmolLM2-1.7B's latent down about tenfold, and changes nothing without rounding.
"""

import math

import torch
from torch import Tensor

# Of the mean weight. Weaker components would need readers so large that 16-bit weights show it.
_LEAST_WEIGHT = 1e-2


def balanced(rows: Tensor, readers: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
    """`rows` are [count, columns], with uncorrelated outputs of one size, and `readers` are [..., count].

    `costs` is what losing each row would add to the loss. The rows' mean square stays as it is.
    """
    weights = costs.clamp(min=0).sqrt()
    weights = weights + _LEAST_WEIGHT * weights.mean() + 1e-100
    scales = (weights / weights.mean()).sqrt()
    # Hartley's matrix is orthogonal and spreads evenly, as Hadamard's does, but it exists at every size.
    places = torch.arange(len(rows)).to(rows)
    angles = torch.outer(places, places) * (2 * math.pi / max(1, len(rows)))
    spread = (angles.cos() + angles.sin()) / math.sqrt(max(1, len(rows)))
    return spread @ (rows * scales[:, None]), (readers / scales) @ spread
