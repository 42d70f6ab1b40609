"""Choose the number format to compute in. Master weights are always float32."""

import torch
from torch import Tensor

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.reader import Checkpoint
from uptrain.engine.losses import divergence
from uptrain.runtime.hardware import has_fast_bfloat16
from uptrain.runtime.launch import Launch

# Nats per token. Rounding costs most models a tenth of this or less, and the small Pythias far more.
_TOLERATED_DIVERGENCE = 0.02
_SAMPLE_TOKENS = 512


def compute_dtype(checkpoints: list[Checkpoint], token_ids: Tensor, launch: Launch) -> torch.dtype:
    """bfloat16 if it is fast on every process, and leaves these models' predictions as they are."""
    if launch.anywhere(not has_fast_bfloat16(launch.device)):
        return torch.float32
    if checkpoints[0].config.is_encoder_decoder:  # T5 was pre-trained in it.
        return torch.bfloat16
    sample = token_ids[None, :_SAMPLE_TOKENS].to(launch.device)
    harmed = launch.is_main and not all(rounding_cost(each, sample) < _TOLERATED_DIVERGENCE for each in checkpoints)
    return torch.float32 if launch.anywhere(harmed) else torch.bfloat16


@torch.no_grad()
def rounding_cost(checkpoint: Checkpoint, sample: Tensor) -> float:
    """Runs one block at a time, because the whole model may only fit once it is sharded."""
    model = BlockwiseModel(checkpoint, sample.device)

    def predictions(dtype: torch.dtype) -> Tensor:
        with model.whole(dtype, keep=False) as whole:
            return whole(sample, use_cache=False).logits.log_softmax(-1, dtype=torch.float32)

    return divergence(predictions(torch.bfloat16), predictions(torch.float32)).item() / sample.numel()
