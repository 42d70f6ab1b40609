"""Attention that PyTorch's fast kernels don't take as it is: a latent's unequal widths, and sinks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

PADDED_ATTENTION = "uptrain_padded_sdpa"
_QUERIES_AT_ONCE = 512
# Left alone, the token after a jump would look like a first token, and become a second attention sink.
_SEEN_ACROSS_A_JUMP = 16


def equally_wide(*heads: Tensor) -> list[Tensor]:
    """Flash kernels need that. Without one, all the scores are held at once: 2 GB for 32 heads and 4,096 tokens."""
    widest = max(each.shape[-1] for each in heads)
    return [functional.pad(each, (0, widest - each.shape[-1])) if each.shape[-1] < widest else each for each in heads]


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    window: int | None,
    sinks: Tensor | None,
    positions: Tensor | None = None,
) -> Tensor:
    """Over whole sequences, [batch, heads, tokens, width], in memory that grows in line with their length.

    The window counts tokens, unless there are `positions` with jumps in them, [batch, tokens].
    """
    length, width, extra = query.shape[2], value.shape[-1], int(sinks is not None)
    if query.is_cuda:  # Where flash can't run, grouped heads would go to the kernel that holds all the scores at once.
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    query, key, value = _with_sinks(query, key, value, scale, sinks)
    attend = partial(functional.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    if not window or (length <= window and positions is None):
        query = functional.pad(query, (0, 0, 1, 0)) if extra else query
        return attend(query, key, value, is_causal=True)[:, :, extra:, :width]
    outputs: list[Tensor] = []
    places = torch.arange(length, device=query.device)
    for rows, queries in zip(places.split(_QUERIES_AT_ONCE), query.split(_QUERIES_AT_ONCE, dim=2), strict=True):
        start = _QUERIES_AT_ONCE * len(outputs)
        first, end = max(0, start - window + 1), start + len(rows)
        distances = rows[:, None] - places[first:end]
        mask = (distances >= 0) & (distances < window)
        if positions is not None:
            is_near = positions[:, None, start:end, None] - positions[:, None, None, first:end] < window
            mask = mask & (is_near | (distances < _SEEN_ACROSS_A_JUMP))
        mask = functional.pad(mask, (extra, 0), value=True)
        keys, values = (torch.cat([h[:, :, :extra], h[:, :, extra + first : extra + end]], dim=2) for h in (key, value))
        outputs.append(attend(queries, keys, values, mask))
    return torch.cat(outputs, dim=2)[..., :width]


def _with_sinks(query: Tensor, key: Tensor, value: Tensor, scale: float | None, sinks: Tensor | None) -> list[Tensor]:
    """A sink becomes a first key with no value, which reads its logit from one more column of the query."""
    if sinks is None:
        return equally_wide(query, key, value)
    assert scale
    # Kernels take widths in eights.
    logits = functional.pad(sinks[:, None, None].to(query.dtype), (7, 0)).expand(*query.shape[:3], -1)
    key, value = functional.pad(key, (0, 8, 1, 0)), functional.pad(value, (0, 8, 1, 0))
    key[:, :, 0, -1] = 1 / scale
    return [torch.cat([query, logits], dim=-1), key, value]


def padded_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Any:
    width, sinks, scale = value.shape[-1], options.pop("s_aux", None), options.get("scaling")
    if mask is None and query.shape[2] > 1:
        key, value = (each[:, :, : query.shape[2]] for each in (key, value))  # A cache of a fixed size has more.
        return causal_attention(query, key, value, scale, options.get("sliding_window"), sinks).transpose(1, 2), None
    if mask is not None and sinks is not None:
        mask = functional.pad(mask, (1, 0), value=True)
    output, _ = sdpa_attention_forward(module, *_with_sinks(query, key, value, scale, sinks), mask, **options)
    return output[..., :width], None


def _mask(**options: Any) -> Tensor | None:
    """None for a whole text with no padding, where a window's mask would grow with the square of its length."""
    padding, is_whole = options.get("attention_mask"), options["q_length"] == options["kv_length"] > 1
    if is_whole and options.get("allow_is_causal_skip") and (padding is None or padding.all()):
        return None
    return sdpa_mask(**options)


AttentionInterface.register(PADDED_ATTENTION, padded_attention)
AttentionMaskInterface.register(PADDED_ATTENTION, _mask)
