"""The ways in which servers round a KV cache, and what each then takes."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from uptrain.settings.fields import as_list

Rounding = Literal["fp8", "q8_0", "q4_0"]
Roundings = Annotated[list[Rounding], BeforeValidator(as_list)]

# llama.cpp's scales make its 4-bit cache 28%, which is still a rival to 25%.
ABOUT_AS_SMALL = 1.15
BLOCK = 32
"""llama.cpp's kinds keep one 16-bit scale for this many numbers."""
BITS: dict[Rounding, float] = {"fp8": 8, "q8_0": 8 + 16 / BLOCK, "q4_0": 4 + 16 / BLOCK}


def cache_bytes(values: int, rounding: Rounding | None, usual_bytes: int = 2) -> int:
    return round(values * (BITS[rounding] / 8 if rounding else usual_bytes))
