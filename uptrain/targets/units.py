"""A latent's weights are stored in units of their own, which make the stock class's norm on it linear.

An RMS norm whose input is far below the root of its epsilon only multiplies by a constant. So the latent is made 2^16
times too small, and the norm's weight restores it. Half of that shrinking is in the block's input norm, which Q and
the rotating keys undo, and half is in the latent's rows. All in the rows would make them subnormal in float16, and so
would the block scales of llama.cpp's quantised types. Every factor is a power of two, so none of it rounds.
"""

import math

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from uptrain.checkpoint.servers import LATENT_TYPE
from uptrain.errors import UserError

MARK, VERSION = "uptrain_latent_version", 1
LATENT_EPS = 1e-6
QUERY, DOWN = "self_attn.q_proj.weight", "self_attn.kv_a_proj_with_mqa.weight"
INPUT_NORM, LATENT_NORM = "input_layernorm.weight", "self_attn.kv_a_layernorm.weight"

_HALF_OF_THE_SHRINKING = 2.0**-8


class Units:
    """Between a stored weight and one of the usual size, which an optimiser can step. Mostly they are the same."""

    def natural(self, name: str, stored: Tensor) -> Tensor:
        return stored

    def stored(self, name: str, natural: Tensor) -> Tensor:
        return natural

    def adapt(self, block: nn.Module) -> None:
        """Make a block compute the same from natural weights."""


class LatentUnits(Units):
    def __init__(self, rank: int) -> None:
        self.rank = rank

    def natural(self, name: str, stored: Tensor) -> Tensor:
        if (factor := self._factor(name, stored)) is None:
            return stored
        # bfloat16 has the range of float32, so a power of two doesn't round it.
        return (stored if stored.dtype == torch.bfloat16 and stored.dim() == 2 else stored.float()) / factor

    def stored(self, name: str, natural: Tensor) -> Tensor:
        return natural if (factor := self._factor(name, natural)) is None else natural * factor

    def adapt(self, block: nn.Module) -> None:
        norm = block.get_submodule(LATENT_NORM.removesuffix(".weight"))
        eps = LATENT_EPS / _HALF_OF_THE_SHRINKING**4
        norm.variance_epsilon = eps  # type: ignore[assignment]
        norm.register_forward_hook(lambda _, __, output: output * math.sqrt(eps))

    def _factor(self, name: str, weight: Tensor) -> Tensor | float | None:
        half = _HALF_OF_THE_SHRINKING
        if name.endswith(DOWN):
            return torch.where(torch.arange(len(weight), device=weight.device) < self.rank, half, 1 / half)[:, None]
        factors = {QUERY: 1 / half, INPUT_NORM: half, LATENT_NORM: math.sqrt(LATENT_EPS) / half**2}
        return next((factor for ending, factor in factors.items() if name.endswith(ending)), None)


def units_of(config: PreTrainedConfig) -> Units:
    if config.model_type != LATENT_TYPE:
        return Units()
    if (version := getattr(config, MARK, None)) != VERSION:
        advice = "Upgrade uptrain." if version else "Only latents that `uptrain convert` made can be uptrained."
        raise UserError(f"This {LATENT_TYPE} model's {MARK} is {version}, and not {VERSION}. {advice}")
    return LatentUnits(config.kv_lora_rank)
