"""Decode as a server does: into a cache that is allocated once, reading each K and V once for its whole group.

transformers' usual cache is copied at every step, and its fixed one has K and V repeated for each query head.
A latent it expands to every head's K and V.
Timing any of those would say more about those copies than about the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedModel, StaticCache

from uptrain.checkpoint.loading import cache_argument

_GROUPED_DECODING = "uptrain_grouped_decoding"


class Decoder:
    """A batch of requests that have each reached the length of `prompt`, or been padded out to `context`."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel, prompt: Tensor, context: int, steps: int) -> None:
        """What a cache holds makes no difference to speed, so most of it can be noise instead of a long prefill."""
        self.model, self.length = model, context - steps
        self._latent_attentions = [module for module in model.modules() if hasattr(module, "expand_kv")]
        self.cache = StaticCache(config=model.config, max_cache_len=context)
        real = model(prompt, use_cache=True, logits_to_keep=1).past_key_values
        for number, layer in enumerate(real.layers):
            self.cache.update(layer.keys, layer.values, number)
            if padding := self.length - layer.keys.shape[2]:
                noise = (
                    torch.randn_like(held[:1, :, :1].expand(-1, -1, padding, -1)).expand(len(held), -1, -1, -1)
                    for held in (layer.keys, layer.values)
                )
                self.cache.update(*noise, number)

    @property
    def cache_bytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.cache.layers)

    @torch.no_grad()
    def step(self, token_ids: Tensor) -> Tensor:
        """[batch, 1] to the next logits."""
        config, usual = self.model.config, self.model.config._attn_implementation
        self.length += 1
        attend = _latent_decoding if self._latent_attentions else _grouped_decoding
        # Not as an argument of the model, which some families don't pass on.
        AttentionInterface.register(_GROUPED_DECODING, partial(attend, filled=self.length))
        config._attn_implementation = _GROUPED_DECODING
        try:
            cache = {cache_argument(self.model): self.cache}
            with _latents_unexpanded(self._latent_attentions):
                return self.model(token_ids, **cache, use_cache=True).logits[:, -1]
        finally:
            config._attn_implementation = usual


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
    module: Any, query: Tensor, latent: Tensor, rotating: Tensor, attention_mask: None, *, filled: int, **options: Any
) -> tuple[Tensor, None]:
    """The latent's readers are applied to the one query and the one output, and not to every cached token."""
    widths = module.qk_nope_head_dim, module.v_head_dim
    for_keys, for_values = module.kv_b_proj.weight.unflatten(0, (query.shape[1], -1)).split(widths, dim=1)
    latent, rotating, query = latent[:, 0, :filled], rotating[:, 0, :filled], query[:, :, 0] * options["scaling"]
    absorbed = torch.einsum("bhs,hsr->bhr", query[..., : widths[0]], for_keys)
    scores = torch.baddbmm(query[..., widths[0] :] @ rotating.mT, absorbed, latent.mT)
    mixed = scores.softmax(-1, dtype=torch.float32).to(latent.dtype) @ latent
    return torch.einsum("bhr,hvr->bhv", mixed, for_values)[:, None], None


def _grouped_decoding(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, filled: int, **options: Any
) -> tuple[Tensor, None]:
    # A group's query heads stand in for positions, so that one pass over its K and V serves them all.
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
    key, value = key[:, :, :filled], value[:, :, :filled]
    output = functional.scaled_dot_product_attention(grouped, key, value, scale=options.get("scaling"))
    return output.reshape(len(query), 1, query.shape[1], -1), None
