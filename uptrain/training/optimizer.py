"""Adam on the trained weights, whole or sharded."""

import math

import torch
from torch import Tensor
from transformers import PreTrainedModel

from uptrain.launch import gathered
from uptrain.training.weights import is_adapter

_MAX_GRADIENT_NORM = 1.0
_LEARNING_RATE_PER_WEIGHT_SIZE = 1.5e-3
_LEAST_LEARNING_RATE_SHARE = 0.2
_SMALL_BATCH = 512
# An adapter's change is a product of two small factors, one of which starts at zero.
_ADAPTER_SPEED_UP = 10


class Optimizer:
    def __init__(self, student: PreTrainedModel) -> None:
        self.weights = {name: weight for name, weight in student.named_parameters() if weight.requires_grad}
        self.peak_learning_rate = torch.zeros((), dtype=torch.float64)
        groups = [
            {"params": [w for name, w in self.weights.items() if is_adapter(name) == adapters], "speed": speed}
            for adapters, speed in ((False, 1), (True, _ADAPTER_SPEED_UP))
        ]
        self._adam = torch.optim.Adam([group for group in groups if group["params"]], betas=(0.9, 0.95), fused=True)
        # Adam would wait for the first step, but a save is loaded into tensors that already exist.
        for weight in self.weights.values():
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}

    def state(self) -> dict[str, Tensor]:
        """Everything that a run needs to go on. These are the live tensors, so loading into them restores it."""
        tensors = {"peak_learning_rate": self.peak_learning_rate}
        for name, weight in self.weights.items():
            tensors[name] = weight.detach()
            tensors |= {f"{name}/{key}": value for key, value in self._adam.state[weight].items()}
        return tensors

    def clip(self) -> float:
        """Returns the gradient's norm before clipping."""
        return gathered(torch.nn.utils.clip_grad_norm_(self.weights.values(), _MAX_GRADIENT_NORM)).item()

    def step(self, learning_rate: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = learning_rate * group["speed"]
        self._adam.step()

    def clear_gradients(self) -> None:
        self._adam.zero_grad()


@torch.no_grad()
def usual_learning_rate(model: torch.nn.Module, batch_tokens: int, divergence: float) -> float:
    """`divergence` is the model's KL from its teacher before training."""
    # Adam moves every weight by about the learning rate, and one family's weights are ten times another's.
    matrices = [weight for name, weight in model.named_parameters() if weight.dim() == 2 and not is_adapter(name)]
    sizes = torch.stack([gathered(matrix.float().square().sum()).div(matrix.numel()).sqrt() for matrix in matrices])
    # The noise of small batches can cost a well-fitted model more than it has left to learn.
    share = min(1.0, max(_LEAST_LEARNING_RATE_SHARE, divergence**2 * math.sqrt(batch_tokens / _SMALL_BATCH)))
    # Rounded, so that every machine and thread count finds the same rate.
    return float(f"{share * _LEARNING_RATE_PER_WEIGHT_SIZE * sizes.median().item():.1e}")
