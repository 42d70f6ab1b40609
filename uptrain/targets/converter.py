"""What a target does to one source: it writes the stock config, and solves each layer in closed form."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uptrain.checkpoint.config import Geometry, context_of, longest_context_of, parse_config, skeleton
from uptrain.checkpoint.servers import has_two_rope_regimes
from uptrain.families import BLOCKS, family_of
from uptrain.families.host import LazyTensors, RawConfig
from uptrain.targets.solving.attention import Attention, Projections
from uptrain.targets.solving.rotation import Rows

Layers = Callable[[int], Attention]
Waves = list[list[int]]
"""What `Converter.arrange` settles for all layers alike: a `Slots`, as plain lists."""


class Sight(NamedTuple):
    """One way for a layer to attend, with the source's heads and RoPE. The matrices have biases."""

    matrices: Projections
    window: int | None = None
    sinks: Tensor | None = None


Trials = Callable[[int, Callable[[int, bool], Sight]], list[int]]
"""Finds so many layers that lose least, given each layer's attention with a change and without it."""


@dataclass(frozen=True)
class Solved:
    matrices: Projections
    """In the order of the output family's projections."""
    others: dict[str, Tensor] = field(default_factory=dict)
    """The block's other tensors that change, named within it."""
    record: dict[str, Any] = field(default_factory=dict)


class Converter(ABC):
    needs_linear_source = False
    """Whether the output has no place for the source's biases and head norms."""
    adds_windows = False
    """Whether what it saves and loses shows only in a long text."""

    def __init__(self, raw: RawConfig) -> None:
        self.raw, self.source = raw, parse_config(raw)
        self.family, self.geometry = family_of(raw["model_type"]), Geometry.of(self.source)
        self.modules = skeleton(self.source)
        self.rotary = getattr(self.modules.base_model, "rotary_emb", None)

    @abstractmethod
    def config(self, waves: Waves | None = None) -> RawConfig:
        """Without `waves`, a config of the same shape that loads on the same servers."""

    @abstractmethod
    def arrange(self, layers: Layers, context: int) -> Waves:
        """Choose how fast each cached pair turns. A config has one such list for all layers."""

    def choose_layers(self, layers: Layers, trials: Trials, context: int) -> Waves:
        """For a shape that treats some layers differently. The result is added to the waves."""
        return []

    @abstractmethod
    def solve(self, attention: Attention, block: LazyTensors, waves: Waves, context: int, seed: int) -> Solved:
        """`block` is the source's, named within it."""

    def carried(self, block: LazyTensors) -> LazyTensors:
        """Those of a block's tensors that need no solving, but that the output's class holds in another form."""
        return {}

    def finished(self, tensors: LazyTensors) -> LazyTensors:
        """From the whole fitted model to what is stored."""
        return tensors

    @cached_property
    def context(self) -> int:
        """The longest distance at which the result can attend."""
        return longest_context_of(self.source)

    def note_on_context(self, is_fitted_to_all: bool) -> str | None:
        """Why `context` is not what the source's config says, if that matters."""
        if not is_fitted_to_all or self.context <= context_of(self.source):
            return None
        return (
            f"RoPE is scaled linearly, so the fit allows for {self.context} tokens. "
            "If the model reads fewer, give --context."
        )

    @cached_property
    def frequencies(self) -> Tensor:
        """[regimes, pairs]: the source's, and under `longrope` also those that it has in a long text."""
        usual = (self.rotary.inv_freq if self.rotary else torch.zeros(0)).double()
        rope = getattr(self.source, "rope_parameters", None) or {}
        if not has_two_rope_regimes(rope):
            return usual[None]
        return torch.stack([usual, usual * torch.tensor(rope["short_factor"]) / torch.tensor(rope["long_factor"])])

    def source_rows(self, device: torch.device) -> Rows:
        pairs = torch.arange(self.frequencies.shape[1], device=device)
        return Rows.of(pairs, self.geometry.head_dim, self.family.interleaved_rope)

    @property
    def rope_gain(self) -> float:
        """What the source's RoPE multiplies the rotating part of each score by."""
        return float(getattr(self.rotary, "attention_scaling", 1)) ** 2

    @property
    def score_scale(self) -> float:
        return self.modules.get_submodule(f"{BLOCKS}.0.{self.family.attention}").scaling

    def longrope(self, frequencies: Tensor, theta: float) -> dict[str, Any]:
        """The one stock RoPE type that sets each frequency separately. One of 0 makes its pair still."""
        stock = theta ** -(torch.arange(frequencies.shape[1], dtype=torch.float64) / frequencies.shape[1])
        short, long = (stock / frequencies[[0, -1]]).clamp(max=1e30).tolist()
        switch_at = self.source.rope_parameters["original_max_position_embeddings"] if short != long else self.context
        return {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "original_max_position_embeddings": min(switch_at, self.context),
        }


def most_useful(savings: Tensor, count: int) -> tuple[list[int], list[int]]:
    """The source's pair and the rank of each of the best slots, from what they save: [pairs, ranks]."""
    best = savings.flatten().topk(min(count, savings.numel())).indices.sort().values
    return (best // savings.shape[1]).tolist(), (best % savings.shape[1]).tolist()


def sample_of(layers: int, count: int = 4) -> Sequence[int]:
    """Spread over the depth."""
    return sorted({(2 * n + 1) * layers // (2 * count) for n in range(count)})
