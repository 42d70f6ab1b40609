"""Choose the number format to compute in. Master weights are always float32."""

import torch
from transformers import PreTrainedModel

from uptrain.data.store import Packed
from uptrain.hardware import has_fast_bfloat16
from uptrain.training.losses import Predictions, divergence

# Nats per token. Rounding costs most models a tenth of this or less, and the small Pythias far more.
_TOLERATED_DIVERGENCE = 0.02


def mixed_precision(device: torch.device, enabled: bool) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


@torch.no_grad()
def tolerates_bfloat16(model: PreTrainedModel, batch: Packed) -> bool:
    """Whether bfloat16 is fast here, and leaves this float32 model's predictions as they are."""
    if not has_fast_bfloat16(model.device):
        return False
    exact = Predictions.of(model, batch)
    with mixed_precision(model.device, True):
        rounded = Predictions.of(model, batch)
    total = 0.0
    for rows in exact.chunks():
        with mixed_precision(model.device, True):
            approximate = rounded.log_probabilities(rows)
        total += divergence(approximate, exact.log_probabilities(rows)).item()
    return total / len(batch.labels) < _TOLERATED_DIVERGENCE
