"""The settings of `bench`."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from uptrain.settings.fields import Items, Lengths, Name, Settings, as_list

KEY_VARIABLE = "UPTRAIN_SERVER_KEY"
"""Not OPENAI_API_KEY, which would send many people's key for OpenAI to another server."""

_USUAL_CONTEXTS = (128, 2048, 8192)
# Each takes a connection, and many systems allow a process 1,024 open files.
_MOST_REQUESTS = 1000


class BenchSettings(Settings):
    models: Annotated[list[Name], Field(min_length=1)]
    """Hub names or folders, or running servers such as http://localhost:8000. Each is compared with the first."""
    batches: Annotated[list[Items], BeforeValidator(as_list), Field(min_length=1)] = [1, 8, 32]
    """Batch sizes to decode at (default: 1,8,32)."""
    contexts: Lengths | None = None
    """Context lengths to decode at (default: 128,2k,8k, each cut to the models' context)."""

    @property
    def servers(self) -> list[str]:
        return [name for name in self.models if name.lower().startswith(("http://", "https://"))]

    def contexts_within(self, limits: list[int | None]) -> list[int]:
        """From the shortest. Only the default is cut to the limits, of which any may be unknown."""
        return sorted(set(self.contexts or (min(filter(None, [usual, *limits])) for usual in _USUAL_CONTEXTS)))

    @model_validator(mode="after")
    def _servers_can_be_timed(self) -> Self:
        # An address is printed and stored, so these messages don't repeat it.
        if any(sign in address.partition("#")[0] for address in self.servers for sign in "@?"):
            raise ValueError(f"a server's address can't hold a login or a query. Put an API key in {KEY_VARIABLE}")
        if self.servers and self.servers != self.models:
            raise ValueError("servers and checkpoints are timed in different ways, so give only one kind")
        if self.servers and max(self.batches) > _MOST_REQUESTS:
            raise ValueError(f"--batches can be at most {_MOST_REQUESTS:,} for a server")
        return self
