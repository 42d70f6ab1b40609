"""The shape of a converted cache. It needs no torch, so that `plan` answers at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

from uptrain.checkpoint.sizing import Size
from uptrain.settings import ConvertSettings, Server

if TYPE_CHECKING:
    from uptrain.targets.converter import Converter


class Target(ABC):
    @classmethod
    @abstractmethod
    def requested(cls, settings: ConvertSettings, source: Size) -> Self | None:
        """The shape that explicit options name, if they name one of this kind."""

    @classmethod
    @abstractmethod
    def within(cls, values: int, source: Size, context: int | None) -> Iterator[Self]:
        """Shapes that cache at most this many numbers for a token in a layer, for `--cache` to choose from.

        That is the mean over a text of `context` tokens, and without a context it holds at any length.
        """

    @classmethod
    @abstractmethod
    def usual(cls, raw: dict[str, Any], context: int) -> Iterator[Self]:
        """The shapes that `plan` lists for a source with this config."""

    @property
    @abstractmethod
    def options(self) -> dict[str, int]:
        """The settings that name this shape."""

    @property
    @abstractmethod
    def label(self) -> str:
        """For a folder's name."""

    @abstractmethod
    def resized(self, source: Size) -> Size:
        """The converted model's."""

    @abstractmethod
    def worth(self, source: Size) -> float:
        """The size of a latent that would lose about as much, by which `--cache` compares shapes of all kinds."""

    def is_slow_in(self, server: Server, source: Size) -> bool:
        """On a CPU, more arithmetic in the attention costs more than a smaller cache saves."""
        return server == "llama.cpp" and self.resized(source).attention_flops(1) > source.attention_flops(1)

    @abstractmethod
    def converter(self, raw: dict[str, Any], server: Server, fits: bool) -> Converter:
        """Raises UserError if this source can't take this shape. Without `fits`, only its config is wanted."""

    def __str__(self) -> str:
        return " ".join(f"--{key.replace('_', '-')} {value}" for key, value in self.options.items())
