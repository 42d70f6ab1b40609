"""Adam on the trained weights, whole or sharded."""

import math
from collections import defaultdict

import torch
from torch import Tensor
from transformers import PreTrainedModel

from uptrain.checkpoint.reader import Checkpoint
from uptrain.engine.method import Method
from uptrain.engine.weights import is_adapter
from uptrain.runtime.launch import gathered
from uptrain.targets.units import units_of

# As shares of a typical weight's size. Adam moves every weight by about the learning rate, and one family's weights
# are ten times another's. The first is the best of short runs on pythia-70m and SmolLM2-135M, and the limit is a guess.
_RATE_FOR_A_SMALL_BATCH, _HIGHEST_RATE = 3.8e-4, 1.5e-3
_SMALL_BATCH = 512
# An adapter's change is a product of two small factors, one of which starts at zero. Ten is usual for LoRA.
_ADAPTER_SPEED_UP = 10
# With `adapters`, each step changes a matrix's outputs by about the rate, and its inputs' mixture by half of that.
# Only the rate itself has been tuned.
_INPUT_FACTOR_SPEED, _OUTPUT_FACTOR_SPEED = 0.5, 2.2


class Optimizer:
    def __init__(
        self, student: PreTrainedModel, peak_rate: float, method: Method, speeds: dict[str, float] | None = None
    ) -> None:
        """`speeds` multiply the rate for single weights."""
        # Saved with the rest, so that a run keeps its rate even if it resumes under a version with another default.
        self._peak_rate = torch.tensor(peak_rate, dtype=torch.float64)
        self._largest_gradient = method.largest_gradient
        self.weights = {name: weight for name, weight in student.named_parameters() if weight.requires_grad}
        by_speed = defaultdict(list)
        for name, weight in self.weights.items():
            by_speed[speeds[name] if speeds else _ADAPTER_SPEED_UP if is_adapter(name) else 1].append(weight)
        groups = [{"params": weights, "speed": speed} for speed, weights in by_speed.items()]
        self._adam = torch.optim.Adam(
            groups, betas=(method.momentum, 0.95), eps=1e-8 * method.largest_gradient, fused=True
        )
        # Adam would wait for the first step, but a save is loaded into tensors that already exist.
        for weight in self.weights.values():
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}

    def state(self, with_moments: bool = True) -> dict[str, Tensor]:
        """Everything that a run needs to go on. These are the live tensors, so loading into them restores it."""
        tensors = {"peak_rate": self._peak_rate}
        for name, weight in self.weights.items():
            tensors[name] = weight.detach()
            tensors |= {f"{name}/{key}": value for key, value in self._adam.state[weight].items() if with_moments}
        return tensors

    def clip(self) -> float:
        """Returns the gradient's norm before clipping."""
        return gathered(torch.nn.utils.clip_grad_norm_(self.weights.values(), self._largest_gradient)).item()

    def step(self, share_of_peak: float) -> float:
        """Returns the learning rate."""
        learning_rate = self._peak_rate.item() * share_of_peak
        for group in self._adam.param_groups:
            group["lr"] = learning_rate * group["speed"]
        self._adam.step()
        return learning_rate

    def clear_gradients(self) -> None:
        self._adam.zero_grad()


@torch.no_grad()
def usual_learning_rate(model: torch.nn.Module, batch_tokens: int) -> float:
    matrices = [weight for name, weight in model.named_parameters() if weight.dim() == 2 and not is_adapter(name)]
    sizes = torch.stack([gathered(matrix.float().square().sum()).div(matrix.numel()).sqrt() for matrix in matrices])
    # The noise of small batches can cost a model more than it has left to learn.
    rate = min(_HIGHEST_RATE, _RATE_FOR_A_SMALL_BATCH * math.sqrt(batch_tokens / _SMALL_BATCH))
    # Rounded, so that every machine and thread count finds the same rate.
    return float(f"{rate * sizes.median().item():.1e}")


def adapter_speeds(student: PreTrainedModel, stored: Checkpoint) -> dict[str, float]:
    """Adam moves each entry by about the rate. These make one rate suit matrices of any shape and size."""
    speeds, units = {}, units_of(stored.config)
    for name, weight in student.named_parameters():
        if ".lora_A." in name:
            (rank, inputs), matrix = weight.shape, name.replace("lora_A.default.", "")
            size = units.natural(matrix, stored.tensors[matrix]()).float().square().mean().sqrt().item()
            speeds[name] = _INPUT_FACTOR_SPEED / math.sqrt(inputs)
            # Rounded, so that every machine and thread count finds the same speed.
            speeds[name.replace("lora_A", "lora_B")] = (
                float(f"{size:.1e}") * _OUTPUT_FACTOR_SPEED * math.sqrt(inputs) / rank
            )
    return speeds
