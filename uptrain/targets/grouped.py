"""Grouped-query attention: a few KV heads, each read by several query heads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from uptrain.checkpoint.sizing import Size
from uptrain.settings import ConvertSettings, Server
from uptrain.targets.target import Target

if TYPE_CHECKING:
    from uptrain.targets.converter import Converter


@dataclass(frozen=True)
class Grouped(Target):
    groups: int
    widen: int = 1

    @classmethod
    def requested(cls, settings: ConvertSettings, source: Size) -> Self | None:
        return cls(settings.groups, settings.widen) if settings.groups else None

    @classmethod
    def within(cls, values: int, source: Size, context: int | None) -> Iterator[Self]:
        for groups in divisors(source.kv_heads):
            if 2 * groups * source.head_dim <= values:
                yield from (cls(groups, widen) for widen in divisors(groups))

    @classmethod
    def usual(cls, raw: dict[str, Any], context: int) -> Iterator[Self]:
        return map(cls, reversed(divisors(Size.of(raw).kv_heads)[:-1]))

    @property
    def options(self) -> dict[str, int]:
        return {"groups": self.groups} | ({"widen": self.widen} if self.widen > 1 else {})

    @property
    def label(self) -> str:
        return f"gqa{self.groups}"

    def resized(self, source: Size) -> Size:
        kv_heads, head_dim = self.groups // self.widen, source.head_dim * self.widen
        attention = 2 * source.hidden * head_dim * (source.heads + kv_heads)
        return replace(source.with_attention(attention), kv_heads=kv_heads, head_dim=head_dim)

    def worth(self, source: Size) -> float:
        """Keys and values share nothing, and nor do the groups. These are rough figures, from SmolLM2-1.7B."""
        return 0.6 * 2 * self.groups * source.head_dim * (self.widen / self.groups) ** 0.25

    def converter(self, raw: dict[str, Any], server: Server, fits: bool) -> Converter:
        from uptrain.targets.grouped_converter import GroupedConverter

        return GroupedConverter(raw, self, fits)


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
