"""The decoding speed that a cache's size predicts: the roofline that `plan` prints by default."""

import math

from uptrain.evaluation.subject import Subject
from uptrain.report.results import SPEED_CARD
from uptrain.settings.gpus import CARDS, roofline_seconds
from uptrain.settings.numbers import GIB
from uptrain.settings.rounding import cache_bytes

_CARD = CARDS[SPEED_CARD]
_ROOM = 0.9 * _CARD.memory_gb * GIB
_USUAL_REQUESTS = 32


def predicted_speeds(subject: Subject, first: Subject, context: int) -> dict[int, float]:
    """Tokens a second, for one request and for a batch. Every model gets the GPUs and the batch that suit the first."""
    if subject.checkpoint.config.is_encoder_decoder:
        return {}
    weights = 2 * first.size.parameters
    gpus = 1 << int(weights // _ROOM).bit_length()
    fit = int((gpus * _ROOM - weights) // max(1, _held(first, context, gpus)))
    size, speeds = subject.size, {}
    for requests in (1, max(1, min(fit, _USUAL_REQUESTS))):
        read = 2 * (size.parameters - size.idle_parameters(requests)) + requests * _held(subject, context, gpus)
        flops = requests * (2 * (size.parameters - size.idle_parameters(1)) + size.attention_flops(context))
        seconds = roofline_seconds(read, flops, _CARD.gb_per_second * 1e9, _CARD.teraflops * 1e12) / gpus
        speeds[requests] = requests / seconds
    return speeds


def _held(subject: Subject, context: int, gpus: int) -> int:
    """With more GPUs than KV heads, each head's cache is copied. A latent is on every GPU."""
    size = subject.size
    copies = gpus if size.latent else math.ceil(gpus / size.kv_heads)
    return copies * cache_bytes(size.cached_values(context), subject.rounding)
