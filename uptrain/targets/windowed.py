"""Sliding windows: some layers keep only their last tokens, with or without grouped heads in all layers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from uptrain.checkpoint.servers import LLAMA_BLOCKS, layers_added_by_vllm
from uptrain.checkpoint.sizing import Size
from uptrain.settings import ConvertSettings, Server
from uptrain.targets.grouped import Grouped
from uptrain.targets.target import Target

if TYPE_CHECKING:
    from uptrain.targets.converter import Converter

_USUAL_WINDOW = 512
# The first is the default. With windows in three quarters of its layers, SmolLM2-1.7B recalls nothing.
_USUAL_SHARES = (1 / 2, 1 / 3, 2 / 3)


@dataclass(frozen=True)
class Windowed(Target):
    window: int
    layers: int
    """How many are windowed."""
    grouped: Grouped | None = None
    covers_context: bool = False
    """The window is as long as the context that was asked for, so it drops nothing."""

    @classmethod
    def requested(cls, settings: ConvertSettings, source: Size) -> Self | None:
        if not settings.window:
            return None
        layers = settings.windowed_layers or _unpadded_count(_USUAL_SHARES[0], len(source.windows))
        covers_context = bool(settings.context and settings.context <= settings.window)
        return cls(settings.window, layers, Grouped.requested(settings, source), covers_context)

    @classmethod
    def within(cls, values: int, source: Size, context: int | None) -> Iterator[Self]:
        if not context or context <= _USUAL_WINDOW:
            return
        for layers in dict.fromkeys(_unpadded_count(share, len(source.windows)) for share in sorted(_USUAL_SHARES)):
            alone = cls(_USUAL_WINDOW, layers)
            room = int(values * len(source.windows) * context / alone.resized(source).cached_tokens(context))
            if room >= source.values_per_layer:
                yield alone
            else:
                yield from (replace(alone, grouped=heads) for heads in Grouped.within(room, source, context))

    @classmethod
    def usual(cls, raw: dict[str, Any], context: int) -> Iterator[Self]:
        source = Size.of(raw)
        turns_whole_heads = (raw.get("rope_parameters") or {}).get(
            "partial_rotary_factor", raw.get("partial_rotary_factor", 1)
        ) == 1
        has_own_window = any(window and window < context for window in source.windows)
        if raw.get("model_type") in LLAMA_BLOCKS and turns_whole_heads and not has_own_window:
            shapes = cls.within(source.values_per_layer, source, context)
            yield from (shape for shape in shapes if not shape.grouped)

    @property
    def options(self) -> dict[str, int]:
        return (self.grouped.options if self.grouped else {}) | {"window": self.window, "windowed_layers": self.layers}

    @property
    def label(self) -> str:
        return (f"{self.grouped.label}-" if self.grouped else "") + f"window{self.window}"

    def resized(self, source: Size) -> Size:
        windows: list[int | None] = [self.window if n < self.layers else None for n in range(len(source.windows))]
        return replace(self.grouped.resized(source) if self.grouped else source, windows=windows)

    def worth(self, source: Size) -> float:
        """A latent's loss follows what it drops over what it keeps, and losses add up.

        In SmolLM2-1.7B, windows in half of the layers cost what a latent of a third does. Grouped sources have less
        for a latent to drop, and in SmolLM2-135M windows beat it.
        """
        whole = source.values_per_layer
        by_heads = whole / self.grouped.worth(source) - 1 if self.grouped else 0
        by_windows = (self.layers / max(0.5, len(source.windows) - self.layers)) ** 2 * whole / source.hidden
        return whole / (1 + by_heads + by_windows)

    def converter(self, raw: dict[str, Any], server: Server, fits: bool) -> Converter:
        from uptrain.targets.windowed_converter import WindowedConverter

        return WindowedConverter(raw, self)


def _unpadded_count(share: float, layers: int) -> int:
    counts = (count for count in range(1, max(2, layers)) if not layers_added_by_vllm(count, layers - count))
    return min(counts, key=lambda count: (abs(count - share * layers), count))
