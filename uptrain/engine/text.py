"""What the engine asks of the text that it trains on."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from uptrain.data.spans import Batch
from uptrain.engine.schedule import Schedule


class Text(Protocol):
    """Every batch is a pure function of the seed and the step."""

    @property
    def schedule(self) -> Schedule: ...

    @property
    def held_out(self) -> Sequence[Batch]: ...

    def prepare(self, step: int) -> None:
        """Every process calls this before it reads a step's sequences."""

    def batch(self, sequences: Iterable[int]) -> Batch: ...

    def discard_before(self, step: int) -> None:
        """No save is older than this step."""
