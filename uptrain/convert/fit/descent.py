"""Natural-gradient steps on one matrix, each of a size that is measured by its effect on the loss."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from uptrain.convert.fit.curvature import Curvature

_MOMENTUM = 0.75
_WARM_UP_STEPS = 2
# Only the stiffest directions are told apart. The rest are measured too roughly, and share one curvature.
_STIFF_ONE_IN = 6
# A window's tokens span few directions. With fewer than this, the rest only look flat, and the steps diverge.
_TOKENS_PER_STIFF_DIRECTION = 5
_LEAST_SHARE_OF_MEAN_CURVATURE = 3e-3
_ADAPTATION = 1.0
_LARGEST_GAIN = 2.0

Keep = Callable[[Tensor], Tensor]
"""Moves a tensor to where it is held between steps."""


class Descent:
    def __init__(self, matrix: Tensor, curvature: Curvature, generator: torch.Generator, keep: Keep) -> None:
        self.matrix, self._momentum = keep(matrix), keep(torch.zeros_like(matrix))
        self._inputs = _Inverse(curvature.inputs[None], curvature.tokens, generator, keep)
        self._outputs = _Inverse(curvature.outputs, curvature.tokens, generator, keep)
        self._gain = 1.0

    def step(self, gradient: Tensor, size: float) -> None:
        direction = self._outputs(self._inputs(gradient).T).T
        length = (direction * gradient).sum().sqrt().item()
        if not 0 < length < math.inf:
            return
        momentum = self._momentum.to(gradient.device)
        # A gradient that opposes the earlier steps shows that they overshot, which the curvature can miss.
        agreement = (gradient * momentum).sum().item() / length
        self._gain = min(_LARGEST_GAIN, self._gain * math.exp(_ADAPTATION * max(-1.0, min(1.0, agreement))))
        direction /= length
        self._momentum.copy_(momentum.lerp_(direction, 1 - _MOMENTUM))
        self.matrix.sub_(direction.lerp_(momentum, _MOMENTUM).to(self.matrix.device), alpha=size * self._gain)


def schedule(steps: int) -> list[float]:
    """Each step's share of the full size: a short warm-up, then a linear decay."""
    return [min(1, (step + 1) / _WARM_UP_STEPS) * (1 - step / steps) for step in range(steps)]


class _Inverse:
    """The inverse of a block-diagonal curvature, [parts, size, size], as a multiple of I less a low-rank part."""

    def __init__(self, curvature: Tensor, tokens: int, generator: torch.Generator, keep: Keep) -> None:
        parts, size, _ = curvature.shape
        stiff = max(1, min(parts * size // _STIFF_ONE_IN, parts * tokens // _TOKENS_PER_STIFF_DIRECTION))
        mean = curvature.diagonal(dim1=1, dim2=2).mean().clamp(min=1e-30)
        curvature = curvature / mean
        basis = torch.randn(parts, size, min(size, stiff), generator=generator).to(curvature)
        for _ in range(2):  # Subspace iteration, which is several times faster than a full decomposition.
            basis = torch.linalg.qr(curvature @ basis).Q
        values, vectors = torch.linalg.eigh((basis.mT @ curvature @ basis).double())
        floor = values.flatten().topk(stiff).values[-1].clamp(min=_LEAST_SHARE_OF_MEAN_CURVATURE)
        self._shrink = keep(basis @ (vectors * (1 - floor / values.clamp(min=floor)).sqrt()[:, None]).float())
        self._scale = 1 / (floor * mean).item()

    def __call__(self, rows: Tensor) -> Tensor:
        """Multiply [rows, parts * size] from the right."""
        shrink = self._shrink.to(rows.device)
        parts = rows.unflatten(1, (len(shrink), -1)).transpose(0, 1)
        return (parts - parts @ shrink @ shrink.mT).transpose(0, 1).flatten(1) * self._scale
