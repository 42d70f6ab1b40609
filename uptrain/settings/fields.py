"""The kinds of value that settings have, with their limits."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from uptrain.settings.gpus import CARDS
from uptrain.settings.numbers import LARGEST_COUNT, parse_count, parse_length, parse_share

SELF = "self"


def _as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def as_list(value: object) -> object:
    return [part.strip() for part in str(value).split(",") if part.strip()] if isinstance(value, str | int) else value


def known_card(name: str, otherwise: str = "") -> str:
    if name.lower() not in CARDS:
        raise ValueError(f"choose from {', '.join(CARDS)}{otherwise}")
    return name.lower()


# The upper limits are far above real use. They turn a slip into a refusal, where it would fill the memory or never end.
Count = Annotated[int, BeforeValidator(parse_count), Field(gt=0, le=LARGEST_COUNT)]
Items = Annotated[int, BeforeValidator(parse_count), Field(gt=0, le=10**6)]
Width = Annotated[int, BeforeValidator(parse_count), Field(gt=0, le=2**16)]
BatchTokens = Annotated[int, BeforeValidator(parse_length), Field(gt=0, le=2**28)]
SequenceTokens = Annotated[int, BeforeValidator(parse_length), Field(gt=0, le=2**24)]
Share = Annotated[float, BeforeValidator(parse_share), Field(gt=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Name = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Folder = Annotated[Path, AfterValidator(Path.expanduser)]
CardName = Annotated[str, AfterValidator(known_card)]
Effort = Literal["quick", "default", "thorough"]
Server = Literal["transformers", "vllm", "sglang", "llama.cpp"]
SERVERS: tuple[Server, ...] = get_args(Server)
Weights = Literal["all", "blocks", "attention", "lora", "adapters"]
Length = Annotated[SequenceTokens, Field(ge=16)]
Lengths = Annotated[list[Length], BeforeValidator(as_list), Field(min_length=1)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


class Tracked(Settings):
    wandb_project: Name | None = None
    """Log to this W&B project, online. Without it the W&B run stays offline, in the output folder."""
