"""The settings of `plan` and `export`."""

from functools import partial
from typing import Annotated

from pydantic import AfterValidator, Field

from uptrain.settings.fields import Count, Folder, Items, Length, Name, Settings, known_card

_known_card = partial(known_card, otherwise=", or give --gpu-memory and --gpu-bandwidth")


class PlanSettings(Settings):
    model: Name
    """Hub name or folder. Only its config.json is read."""
    context: Length | None = None
    """Tokens in each request, such as 32k (default: the model's context, up to 8k)."""
    batch: Items = 32
    """Requests served at once."""
    gpu: Annotated[str, AfterValidator(_known_card)] = "h100"
    """b200, h200, h100, h100-pcie, a100, a100-40, l40s, l4 or rtx4090."""
    gpu_memory: Annotated[float, Field(ge=0.1, le=10**6)] | None = None
    """Each GPU's memory in GB, for another card."""
    gpu_bandwidth: Annotated[float, Field(ge=0.1, le=10**6)] | None = None
    """Each GPU's memory bandwidth in GB/s, for another card."""
    gpus: Items | None = None
    """How many GPUs serve one copy of the model (default: the fewest that hold it)."""
    pretrain_tokens: Count | None = None
    """How many tokens the model was pre-trained on (default: 2T is assumed)."""
    tokens: Count | None = None
    """An uptraining budget to cost as well, such as 500M."""
    seq_len: Length | None = None
    """The length of the training sequences to cost (default: 2k, as in train)."""


class ExportSettings(Settings):
    model: Name
    """Hub name or folder of the checkpoint."""
    gguf: Folder
    """The new file."""
