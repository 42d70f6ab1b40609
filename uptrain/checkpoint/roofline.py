"""What a model's size allows when GPUs serve it with 16-bit weights."""

import math
from dataclasses import dataclass

from uptrain.checkpoint.sizing import Size
from uptrain.settings.gpus import Card, roofline_seconds


@dataclass(frozen=True)
class Serving:
    card: Card
    gpus: int
    context: int

    @classmethod
    def of(cls, size: Size, card: Card, context: int, gpus: int | None = None) -> Serving:
        """By default, on the fewest GPUs that hold the weights."""
        return cls(card, gpus or 1 << (2 * size.parameters // card.usable_bytes).bit_length(), context)

    def requests(self, size: Size, bits: float = 16) -> int:
        """How many of the whole context fit beside the weights. `bits` are those of a cached number."""
        free = max(0, self.gpus * self.card.usable_bytes - 2 * size.parameters)
        return int(free // max(1, self._held(size, bits)))

    def tokens_per_second(self, size: Size, batch: int, bits: float = 16) -> float:
        """The bound on decoding, whether or not the batch fits."""
        read = 2 * (size.parameters - size.idle_parameters(batch)) + batch * self._held(size, bits)
        flops = batch * (2 * (size.parameters - size.idle_parameters(1)) + size.attention_flops(self.context))
        card = self.card
        return batch * self.gpus / roofline_seconds(read, flops, card.gb_per_second * 1e9, card.teraflops * 1e12)

    def _held(self, size: Size, bits: float) -> float:
        """With more GPUs than KV heads, each head's cache is copied. A latent is on every GPU."""
        copies = self.gpus if size.latent else math.ceil(self.gpus / size.kv_heads)
        return copies * size.cached_values(self.context) * bits / 8
