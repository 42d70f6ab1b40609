"""How a student is trained, apart from its text and its schedule."""

from dataclasses import dataclass
from typing import Literal

from uptrain.settings import Weights


@dataclass(frozen=True)
class Method:
    weights: Weights | Literal["adapters"]
    """`adapters` is LoRA on the attention alone, which is all that a closed form needs."""
    lora_rank: int = 64
    learning_rate: float | None = None
    """The peak. By default it follows the size of the weights and of the batch."""
    follows_loss: bool = False
    """Multiply the rate and `layer_weight` by the root of the starting KL, so that they suit a loss of any size."""
    momentum: float = 0.9
    largest_gradient: float = 1.0
    layer_weight: float = 0.0
    """Of each block's relative error, beside the KL divergence."""
    guards_first_tokens: bool = False
    streams: bool = False
    """Leave the frozen weights of a large model on disk, and read each block when it runs."""
    micro_batch_tokens: int = 4096
    activation_checkpointing: Literal["auto", "always", "never"] = "auto"
    compile: bool = False
    save_every: int = 200
    target_kl: float | None = None
    seed: int = 0
