"""Run a decoder with its KV cache rounded as a server's is. The numbers change, but their dtype and memory don't."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn
from transformers import PreTrainedConfig

from uptrain.checkpoint.sizing import Size
from uptrain.errors import UserError
from uptrain.settings.rounding import BLOCK, Rounding

_NARROWEST_ROTATION = 64


def require_roundable(name: str, size: Size, is_encoder_decoder: bool, kind: Rounding) -> None:
    if is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder, and only a decoder's cache can be rounded.")
    if kind != "fp8" and size.row_width % BLOCK:
        raise UserError(
            f"llama.cpp has no {kind} cache for {name}: it caches rows of {size.row_width} numbers, "
            f"which blocks of {BLOCK} don't divide. fp8 takes any width."
        )


@contextmanager
def rounded_cache(model: Any, kind: Rounding | None, config: PreTrainedConfig | None = None) -> Iterator[None]:
    """Within it, attention sees only rounded keys and values, in prefill too, and with or without a cache.

    It is for scoring: no gradient passes through the rounding. With no `kind`, nothing changes.
    A single block needs its model's `config`.
    """
    with ExitStack() as hooks:
        if kind:
            config = config or model.config
            require_roundable(config.model_type, Size.of(config.to_dict()), config.is_encoder_decoder, kind)
            rounder = _Rounder(kind, config.model_type)
            for module in _attention_modules(model, config.model_type):
                hooks.enter_context(module.register_forward_pre_hook(rounder.intercept, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(rounder.require_effect))
        yield


def rounded(values: Tensor, kind: Rounding) -> Tensor:
    """In float32. llama.cpp's blocks run along the last dimension, and match its reference code bit for bit."""
    values = values.detach().float()
    if kind == "fp8":  # vLLM's scales are 1 unless a checkpoint brings its own, and its kernels saturate.
        largest = torch.finfo(torch.float8_e4m3fn).max
        return values.clamp(-largest, largest).to(torch.float8_e4m3fn).float()
    blocks = values.unflatten(-1, (-1, BLOCK))
    extreme = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    scale = extreme.abs() / 127 if kind == "q8_0" else extreme / -8
    scaled = blocks * torch.where(scale == 0, 0, 1 / scale)
    # q8_0 rounds halves away from zero, and q4_0 upward.
    steps = scaled.trunc() + (2 * scaled.frac()).trunc() if kind == "q8_0" else (scaled + 8.5).trunc().clamp(max=15) - 8
    return (steps * scale.half().float()).flatten(-2)


def _as_cached(keys: Tensor, values: Tensor, kind: Rounding, is_latent: bool) -> tuple[Tensor, ...]:
    if is_latent:  # The normed latent and the rotating key are one row, and llama.cpp doesn't rotate it.
        return rounded(torch.cat([keys, values], -1), kind).split([keys.shape[-1], values.shape[-1]], -1)
    # llama.cpp rotates a key in the widest parts that divide it, and a value in the narrowest.
    width = keys.shape[-1]
    return _rounded_rotated(keys, kind, width & -width), _rounded_rotated(values, kind, _NARROWEST_ROTATION)


def _rounded_rotated(heads: Tensor, kind: Rounding, part: int) -> Tensor:
    """The rotation spreads outliers over a block. It is its own inverse, which llama.cpp applies on the other side."""
    if kind == "fp8" or heads.shape[-1] % _NARROWEST_ROTATION:
        return rounded(heads, kind)

    def rotated(rows: Tensor) -> Tensor:
        return (rows.unflatten(-1, (-1, part)) @ _rotation(part, rows.device)).flatten(-2)

    with torch.autocast(heads.device.type, enabled=False):
        return rotated(rounded(rotated(heads.float()), kind))


@cache
def _rotation(size: int, device: torch.device) -> Tensor:
    return torch.tensor(hadamard(size) / size**0.5, dtype=torch.float32, device=device)


def _attention_modules(model: nn.Module, family: str) -> list[nn.Module]:
    """The innermost, since some families wrap theirs in another."""

    def attends(module: nn.Module) -> bool:
        return type(module).__name__.endswith(("Attention", "Attention2", "MLA"))

    found = [module for module in model.modules() if attends(module) and sum(map(attends, module.modules())) == 1]
    if not found:
        raise _unreachable(family)
    return found


def _unreachable(family: str) -> UserError:
    return UserError(f"A {family} model doesn't fill its cache as other decoders do, so that can't be rounded.")


class _Rounder:
    """Whatever a family computes, and whichever kernel attends, what it hands to `cache.update` is what is cached."""

    def __init__(self, kind: Rounding, family: str) -> None:
        self._kind, self._family, self._has_rounded = kind, family, False

    def intercept(self, module: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
        is_latent = bool(getattr(module, "kv_lora_rank", None))
        name = "layer_past" if "layer_past" in options else "cache"
        return arguments, options | {name: _Cache(partial(self._update, is_latent), options.get(name))}

    def require_effect(self, *_: object) -> None:
        """Scores of an unrounded model must never pass for a rounded one's."""
        if not self._has_rounded:
            raise _unreachable(self._family)

    def _update(self, is_latent: bool, real: Any, keys: Tensor, values: Tensor, *more: Any, **options: Any) -> Any:
        self._has_rounded = True
        new_keys, new_values = _as_cached(keys, values, self._kind, is_latent)
        pair = new_keys.to(keys.dtype), new_values.to(values.dtype)
        return pair if real is None else real.update(*pair, *more, **options)


class _Cache:
    """Stands in for the real cache, or for none, in one call of one module."""

    def __init__(self, update: Any, real: Any) -> None:
        self.update, self._real = partial(update, real), real

    def get_seq_length(self, *layer: int) -> int:
        return 0 if self._real is None else self._real.get_seq_length(*layer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)
