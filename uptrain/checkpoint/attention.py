"""Attention for a latent, whose keys and values differ in width."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

PADDED_ATTENTION = "uptrain_padded_sdpa"


def equally_wide(*heads: Tensor) -> list[Tensor]:
    """Flash kernels need that. Without one, all the scores are held at once: 2 GB for 32 heads and 4,096 tokens."""
    widest = max(each.shape[-1] for each in heads)
    return [functional.pad(each, (0, widest - each.shape[-1])) if each.shape[-1] < widest else each for each in heads]


def _padded(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
    output, weights = sdpa_attention_forward(module, *equally_wide(query, key, value), *rest, **options)
    return output[..., : value.shape[-1]], weights


AttentionInterface.register(PADDED_ATTENTION, _padded)
AttentionMaskInterface.register(PADDED_ATTENTION, sdpa_mask)
