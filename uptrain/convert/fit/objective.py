"""The error that the fit minimises in each block."""

import torch
from torch import Tensor

from uptrain.convert.fit.blocks import Block

# The rest of the weight is spread evenly, because the sensitivity is measured on few tokens.
_SENSITIVITY_SHARE = 0.8


class Objective:
    """A block's error relative to each token's own size, with directions weighted by their effect on predictions."""

    def __init__(self, sensitivity: Tensor, dtype: torch.dtype) -> None:
        size = len(sensitivity)
        even = torch.eye(size, device=sensitivity.device)
        metric = even.lerp(sensitivity * (size / sensitivity.trace().clamp(min=1e-20)), _SENSITIVITY_SHARE)
        self._root = torch.linalg.cholesky(metric).to(dtype)

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        """The mean length of the tokens' errors. Their mean square would be ruled by a few delimiters."""
        target = target.to(output.device)
        relative = (output - target) / token_sizes(target)
        return (relative.to(self._root.dtype) @ self._root).float().norm(dim=-1).mean()

    def probe(self, output: Tensor, generator: torch.Generator) -> Tensor:
        """A random gradient at the block's output whose covariance is the curvature of the squared error."""
        noise = torch.randn(output.shape, generator=generator).to(self._root)
        return (noise @ self._root.T).float() / token_sizes(output.detach())

    @torch.no_grad()
    def error_of(self, block: Block, inputs: Tensor, targets: Tensor) -> float:
        """The mean over batches."""
        return torch.stack([self(block(x), y) for x, y in zip(inputs, targets, strict=True)]).mean().item()


def token_sizes(hidden: Tensor) -> Tensor:
    return hidden.norm(dim=-1, keepdim=True).clamp(min=1e-6)
