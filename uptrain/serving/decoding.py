"""Decode as a server does: into a cache that is allocated once, reading each K and V once for its whole group.

transformers' usual cache is copied at every step, and so are the windowed layers of its fixed one, whose K and V are
repeated for each query head. A latent it expands to every head's K and V.
Timing any of those would say more about those copies than about the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, PreTrainedModel, StaticCache, StaticLayer

from uptrain.checkpoint.loading import cache_argument

_GROUPED_DECODING, _LATENT_DECODING = "uptrain_grouped_decoding", "uptrain_latent_decoding"
# Not cuDNN's, which makes a new plan for each length, and so at every step.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Decoder:
    """A batch of requests that have each reached the length of `prompt`, or been padded out to `context`."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel, prompt: Tensor, context: int, steps: int) -> None:
        self.model = model
        self._latent_attentions = [module for module in model.modules() if hasattr(module, "expand_kv")]
        self.cache = StaticCache(config=model.config, max_cache_len=context)
        prefilled = model(prompt, use_cache=True, logits_to_keep=1).past_key_values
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
        config._attn_implementation = _LATENT_DECODING if self._latent_attentions else _GROUPED_DECODING
        try:
            cache = {cache_argument(self.model): self.cache}
            with _latents_unexpanded(self._latent_attentions), sdpa_kernel(_KERNELS):
                return self.model(token_ids, **cache, use_cache=True).logits[:, -1]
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


@contextmanager
def _latents_unexpanded(attentions: list[Any]) -> Iterator[None]:
    for attention in attentions:
        attention.expand_kv = lambda *cached: cached
    try:
        yield
    finally:
        for attention in attentions:
            del attention.expand_kv


def _latent_decoding(
    module: Any, query: Tensor, latent: Tensor, rotating: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    """The latent's readers are applied to the one query and the one output, and not to every cached token."""
    widths = module.qk_nope_head_dim, module.v_head_dim
    for_keys, for_values = module.kv_b_proj.weight.unflatten(0, (query.shape[1], -1)).split(widths, dim=1)
    latent, rotating, query = latent[:, 0], rotating[:, 0], query[:, :, 0] * options["scaling"]
    absorbed = torch.einsum("bhs,hsr->bhr", query[..., : widths[0]], for_keys)
    scores = torch.baddbmm(query[..., widths[0] :] @ rotating.mT, absorbed, latent.mT)
    mixed = scores.softmax(-1, dtype=torch.float32).to(latent.dtype) @ latent
    return torch.einsum("bhr,hvr->bhv", mixed, for_values)[:, None], None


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
AttentionInterface.register(_LATENT_DECODING, _latent_decoding)
