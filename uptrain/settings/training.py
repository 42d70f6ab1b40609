"""The settings of `train`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from uptrain.settings.fields import (
    SELF,
    BatchTokens,
    CardName,
    Count,
    Folder,
    Items,
    Length,
    Name,
    Seed,
    SequenceTokens,
    Settings,
    Share,
    Tracked,
    Weights,
    Width,
)
from uptrain.settings.numbers import parse_share

Precision = Literal["auto", "bfloat16", "float32"]

LONGEST_DEFAULT_SEQUENCE = 2048
# Attention makes a long step slow, and it may leave processes idle.
STEPS_PER_LONG_STEP = 16
# In small batches, whole weights gain more noise than a fitted model has left to learn. Where that ends is a guess.
_MOST_FOR_ADAPTERS = 10_000_000


def _as_mixture(value: object) -> object:
    return ",".join(f"{data}={weight}" for data, weight in value.items()) if isinstance(value, dict) else value


class TrainSettings(Tracked):
    model: Name
    """The converted checkpoint."""
    out: Folder
    """New folder for the result. Unfinished work is kept beside it, in OUT.partial."""
    data: Annotated[Name, BeforeValidator(_as_mixture)] = SELF
    """Local files, a hub dataset, self for text that the source model writes, or a mixture: web/=3,code/=1."""
    tokens: Count | None = None
    """The budget, such as 40k (40,000), 500M or 2e9."""
    pretrain_tokens: Count | None = None
    """How many tokens the model was pre-trained on. Without --tokens, the budget is --fraction of it."""
    fraction: Share = 0.05
    """The share of --pretrain-tokens to train on."""
    target_kl: Annotated[float, Field(gt=0)] | None = None
    """Stop early, once the held-out KL divergence from the source is this low, in nats a token."""
    loss: Literal["distill", "ce"] = "distill"
    """distill learns from the source model's logits; ce is the paper's continued pre-training."""
    assistant_only: bool = False
    """In chats, take the loss on the assistant's turns alone. Plain text and drills are trained on in full."""
    weights: Weights | None = None
    """all, blocks, attention, lora, adapters (default: all with ce, adapters to 10M tokens after a fit, or blocks)."""
    drills: Annotated[float, BeforeValidator(parse_share), Field(ge=0, le=0.9)] | None = None
    """With distill, the share of sequences that are drills for skills (default: half, and less past 4M tokens)."""
    context: Length | None = None
    """The longest distance to train, by jumps in positions and some long sequences (default: the conversion's)."""
    lora_rank: Width = 64
    """With --weights lora or adapters, the rank of the change to each matrix."""
    teacher: Name | None = None
    """The source model, if it is no longer where uptrain.json says."""
    seq_len: Annotated[SequenceTokens, Field(ge=2)] | None = None
    """Tokens per training sequence (default: 256 to 2048, from the budget, any chats and any sliding window)."""
    batch_tokens: BatchTokens | None = None
    """Tokens per optimiser step, over all processes (default: from the budget)."""
    micro_batch_tokens: BatchTokens = 4096
    """The most tokens that one process runs at once, in whole sequences. Lower it to save memory."""
    activation_checkpointing: Literal["auto", "always", "never"] = "auto"
    """Recompute each block in the backward pass to save memory. auto does so only if the activations won't fit."""
    precision: Precision = "auto"
    """What to compute in. auto is bfloat16 if the hardware has it and it hardly changes the source's predictions."""
    compile: bool = False
    """Compile the blocks with torch.compile. That takes a minute or two, and speeds up long runs on GPUs."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """The peak learning rate (default: from the size of the weights and of the batch)."""
    save_every: Count = 200
    """Steps between saves of the training state, from which the same command resumes."""
    seed: Seed = 0
    """Seed for everything random."""

    @model_validator(mode="after")
    def _has_a_budget(self) -> Self:
        if self.tokens is None and self.pretrain_tokens is None:
            raise ValueError("set a budget: --tokens, or --pretrain-tokens to train on --fraction of them")
        return self

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.target_kl and self.loss != "distill":
            raise ValueError("--target-kl needs --loss distill, which measures the divergence")
        if self.drills and self.loss != "distill":
            raise ValueError("--drills needs --loss distill, in which the source gives the answers")
        if self.weights == "adapters" and self.loss != "distill":
            raise ValueError("--weights adapters needs --loss distill. With ce, use lora")
        if "lora_rank" in self.model_fields_set and not self.has_low_rank:
            raise ValueError("--lora-rank needs --weights lora or adapters")
        return self

    def after_a_fit(self) -> Self:
        """With the default for a fitted model. A rate that was given is meant for whole weights."""
        is_open = self.loss == "distill" and not (self.weights or self.learning_rate)
        return (
            self.model_copy(update={"weights": "adapters"}) if is_open and self.budget <= _MOST_FOR_ADAPTERS else self
        )

    @property
    def has_low_rank(self) -> bool:
        return self.weights in ("lora", "adapters")

    @property
    def trained_weights(self) -> Weights:
        return self.weights or ("all" if self.loss == "ce" else "blocks")

    @property
    def budget(self) -> int:
        return self.tokens or max(1, round(self.fraction * (self.pretrain_tokens or 0)))


class Cluster(Settings):
    """What `--dry-run` rehearses on. A real run takes all of this from its launcher."""

    gpu: CardName = "h100"
    """With --dry-run, the card: b200, h200, h100, h100-pcie, a100, a100-40, l40s, l4 or rtx4090."""
    gpus: Annotated[Items, Field(le=2**14)] | None = None
    """With --dry-run, how many there are in all (default: as launched, or 1)."""
    shards: Items | None = None
    """With --dry-run, how many of them share one copy of the weights; 1 is DDP (default: as launched, or all)."""
