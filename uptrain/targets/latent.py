"""A latent cache (multi-head latent attention): one vector for all of a layer's heads, and a few rotating keys."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from uptrain.checkpoint.servers import LLAMA_BLOCKS, VLLM_LATENT_HEADS, VLLM_LATENT_SHAPE
from uptrain.checkpoint.sizing import Size, latent_attention_parameters
from uptrain.settings import ConvertSettings, Server
from uptrain.targets.target import Target

if TYPE_CHECKING:
    from uptrain.targets.converter import Converter

# Kernels and llama.cpp's quantised types work in blocks of this many.
_BLOCK = 32


@dataclass(frozen=True)
class Latent(Target):
    rank: int
    rope_dim: int

    @classmethod
    def requested(cls, settings: ConvertSettings, source: Size) -> Self | None:
        if not settings.latent:
            return None
        usual = _usual_rope_dim(settings.latent, source)
        for_kernels = settings.server in ("vllm", "sglang")
        return cls(settings.latent, settings.rope_dim or (VLLM_LATENT_SHAPE[1] if for_kernels else usual))

    @classmethod
    def within(cls, values: int, source: Size, context: int | None) -> Iterator[Self]:
        usual = _usual_rope_dim(values, source)
        rank = min(values - usual, source.hidden)
        if _BLOCK <= (whole := round(rank / _BLOCK) * _BLOCK) <= min(values - max(2, usual // 2), source.hidden):
            rank = whole
        if rank > 0:  # The rotating part takes what the rounding leaves.
            yield cls(rank, max(2, min(values - rank, usual + _BLOCK // 2, source.kv_heads * source.head_dim) // 2 * 2))
        if sum(VLLM_LATENT_SHAPE) <= values:
            yield cls(*VLLM_LATENT_SHAPE)

    @classmethod
    def usual(cls, raw: dict[str, Any], context: int) -> Iterator[Self]:
        source = Size.of(raw)
        if raw.get("model_type") in LLAMA_BLOCKS:
            halvings = (source.values_per_layer // parts for parts in (2, 4, 8))
            yield from dict.fromkeys(shape for values in halvings for shape in cls.within(values, source, context))

    @property
    def options(self) -> dict[str, int]:
        return {"latent": self.rank, "rope_dim": self.rope_dim}

    @property
    def label(self) -> str:
        return f"latent{self.rank}"

    def head_widths(self, source: Size) -> tuple[int, int]:
        """Of a head's still keys and of its values. In vLLM's shape they are padded to widths that its kernels take."""
        padded = VLLM_LATENT_HEADS if (self.rank, self.rope_dim) == VLLM_LATENT_SHAPE else ()
        return next((widths for widths in padded if min(widths) >= source.head_dim), (source.head_dim,) * 2)

    def resized(self, source: Size) -> Size:
        shape = self.rank, self.rope_dim, *self.head_widths(source)
        converted = source.with_attention(latent_attention_parameters(source.hidden, source.heads, *shape))
        windows: list[int | None] = [None] * len(source.windows)
        return replace(converted, kv_heads=source.heads, latent=(self.rank, self.rope_dim), windows=windows)

    def worth(self, source: Size) -> float:
        return self.rank + self.rope_dim

    def converter(self, raw: dict[str, Any], server: Server, fits: bool) -> Converter:
        from uptrain.targets.latent_converter import LatentConverter

        return LatentConverter(raw, self, server)


def _usual_rope_dim(values: int, source: Size) -> int:
    """About an eighth of the cache, in whole heads' worth, and a head's worth where that is at most a third."""
    heads = min(source.kv_heads, 3, round(values / 8 / source.head_dim))
    return max(2, heads * source.head_dim or min(source.head_dim, values // 3) // 2 * 2)
