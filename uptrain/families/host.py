"""The interface for presenting one family's checkpoint as another's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

# config.json as written, in whichever spelling its author used.
RawConfig = dict[str, Any]
# Each tensor is read or computed when called for, so that memory doesn't follow the model's size.
LazyTensors = dict[str, Callable[[], Tensor]]


@dataclass(frozen=True)
class Host:
    config: Callable[[RawConfig, PreTrainedConfig], RawConfig]
    tensors: Callable[[LazyTensors, PreTrainedConfig], LazyTensors]
