"""How a student is trained, apart from its text and its schedule."""

from dataclasses import dataclass
from typing import Literal

from uptrain.settings import Weights


@dataclass(frozen=True)
class Method:
    weights: Weights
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


# For a student that is close to its teacher already. docs/method.md has the comparisons that chose these. The rate is
# near the best for SmolLM2-135M at a KL of 0.1 and of 0.75.
REFINING = Method(
    weights="adapters",
    learning_rate=0.02,
    follows_loss=True,
    momentum=0.7,
    largest_gradient=0.01,  # Gradients are far larger, so that each step has the same say.
    layer_weight=10.0,
    streams=True,
)
