"""Choose the number format to compute in. Master weights are always float32."""

from collections.abc import Iterable

import torch
from torch import Tensor

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.reader import Checkpoint
from uptrain.engine.losses import divergence
from uptrain.errors import UserError
from uptrain.runtime.hardware import has_fast_bfloat16
from uptrain.runtime.launch import Launch
from uptrain.runtime.progress import log

# Nats per token. Rounding costs most models a tenth of this or less, and the small Pythias far more.
_TOLERATED_DIVERGENCE = 0.02
_SAMPLE_TOKENS = 512


def compute_dtype(sources: Iterable[Checkpoint], token_ids: Tensor, launch: Launch) -> torch.dtype:
    """bfloat16 if it is fast on every process, and leaves these models' predictions as they are.

    A student is no judge of that: after pooling its predictions are noise, which any rounding changes.
    Only the first process goes through `sources`, and only if it has to.
    """
    if launch.anywhere(not has_fast_bfloat16(launch.device)):
        return torch.float32
    sample = token_ids[None, :_SAMPLE_TOKENS].to(launch.device)
    harmed = launch.is_main and any(_is_harmed(source, sample) for source in sources)
    return torch.float32 if launch.anywhere(harmed) else torch.bfloat16


def require_bfloat16(launch: Launch) -> None:
    """For a user who has asked for it."""
    if launch.anywhere(not has_fast_bfloat16(launch.device)):
        if launch.device.type == "cuda":
            raise UserError("--precision bfloat16 needs GPUs of the Ampere generation or later.")
        log.warning("This CPU has no bfloat16 instructions, so --precision float32 would be far faster.")


def _is_harmed(source: Checkpoint, sample: Tensor) -> bool:
    # T5 was pre-trained in it.
    if source.config.is_encoder_decoder or (cost := rounding_cost(source, sample)) < _TOLERATED_DIVERGENCE:
        return False
    log.info(
        "bfloat16 changes the predictions of %s by %.3f nats a token, so float32 is used.", source.location.name, cost
    )
    return True


@torch.no_grad()
def rounding_cost(checkpoint: Checkpoint, sample: Tensor) -> float:
    """Runs one block at a time, because the whole model may only fit once it is sharded."""
    model = BlockwiseModel(checkpoint, sample.device)

    def predictions(dtype: torch.dtype) -> Tensor:
        with model.whole(dtype, keep=False) as whole:
            return whole(sample, use_cache=False).logits.log_softmax(-1, dtype=torch.float32)

    return divergence(predictions(torch.bfloat16), predictions(torch.float32)).item() / sample.numel()
