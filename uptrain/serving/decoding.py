"""Decode as a server does: into a cache that is allocated once, reading each K and V once for its whole group.

transformers' usual cache is copied at every step, and so are the windowed layers of its fixed one, whose K and V are
repeated for each query head. Timing those would say more about those copies than about the model.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, PreTrainedModel, StaticCache, StaticLayer

from uptrain.checkpoint.latent_attention import latent_attention, read_latents_in_place

_GROUPED_DECODING, _LATENT_DECODING = "uptrain_grouped_decoding", "uptrain_latent_decoding"
# Not cuDNN's, which makes a new plan for each length, and so at every step.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Decoder:
    """A batch of requests that have each reached the length of `prompt`, or been padded out to `context`."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel, prompt: Tensor, context: int, steps: int) -> None:
        self.model = model
        self._attention = _LATENT_DECODING if read_latents_in_place(model) else _GROUPED_DECODING
        self.cache = StaticCache(config=model.config, max_cache_len=context)
        prefilled = model(prompt, use_cache=True, logits_to_keep=1).cache
        self.cache.layers = [
            _Ring(layer.max_cache_len, real.keys, real.values, context - steps)
            for layer, real in zip(self.cache.layers, prefilled.layers, strict=True)
        ]

    @property
    def cache_bytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.cache.layers)

    @torch.no_grad()
    def step(self, token_ids: Tensor) -> Tensor:
        """[batch, 1] to the next logits."""
        config, usual = self.model.config, self.model.config._attn_implementation
        config._attn_implementation = self._attention
        try:
            with sdpa_kernel(_KERNELS):
                return self.model(token_ids, cache=self.cache, use_cache=True).logits[:, -1]
        finally:
            config._attn_implementation = usual


class _Ring(StaticLayer):
    """One layer's cache. In a window the newest token overwrites the oldest: rotated keys can come in any order."""

    def __init__(self, slots: int, keys: Tensor, values: Tensor, length: int) -> None:
        """What a cache holds makes no difference to speed, so noise comes before these, instead of a long prefill."""
        super().__init__(max_cache_len=slots)
        self.lazy_initialization(keys, values)
        self.length, kept = length, min(slots, keys.shape[2])
        places = torch.arange(length - kept, length, device=keys.device) % slots
        for held, real in ((self.keys, keys), (self.values, values)):
            held[:] = torch.randn_like(held[:1, :1])
            held[:, :, places] = real[:, :, -kept:]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        place = self.length % self.max_cache_len
        self.keys[:, :, place], self.values[:, :, place] = keys[:, :, 0], values[:, :, 0]
        self.length += 1
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]

    def get_seq_length(self) -> int:
        return self.length


def _grouped_decoding(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    # A group's query heads stand in for positions, so that one pass over its K and V serves them all.
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
    if (sinks := options.get("s_aux")) is None:
        output = functional.scaled_dot_product_attention(grouped, key, value, scale=options.get("scaling"))
    else:  # PyTorch's kernels take no sink, and to add it as one more key would copy the cache.
        scores = (grouped * options["scaling"] @ key.mT).float()
        total = torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks.view(key.shape[1], -1, 1).float())
        output = (scores - total).exp().to(value.dtype) @ value
    return output.reshape(len(query), 1, query.shape[1], -1), None


AttentionInterface.register(_GROUPED_DECODING, _grouped_decoding)
AttentionInterface.register(_LATENT_DECODING, latent_attention)
