"""The settings of `bench`."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from uptrain.settings.fields import Items, Lengths, Name, Settings, as_list


class BenchSettings(Settings):
    models: Annotated[list[Name], Field(min_length=1)]
    """Hub names or folders. Each is compared with the first."""
    batches: Annotated[list[Items], BeforeValidator(as_list), Field(min_length=1)] = [1, 8, 32]
    """Batch sizes to decode at (default: 1,8,32)."""
    contexts: Lengths | None = None
    """Context lengths to decode at (default: 128,2k,8k, each cut to the models' context)."""
