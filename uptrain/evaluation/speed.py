"""The decoding speed that a cache's size predicts: the roofline that `plan` prints by default."""

from uptrain.checkpoint.roofline import Serving
from uptrain.evaluation.subject import Subject
from uptrain.report.results import SPEED_CARD
from uptrain.settings.gpus import CARDS
from uptrain.settings.rounding import BITS

_USUAL_REQUESTS = 32


def predicted_speeds(subject: Subject, first: Subject, context: int) -> dict[int, float]:
    """Tokens a second, for one request and for a batch. Every model gets the GPUs and the batch that suit the first."""
    if subject.checkpoint.config.is_encoder_decoder:
        return {}
    serving = Serving.of(first.size, CARDS[SPEED_CARD], context)
    batch = max(1, min(serving.requests(first.size), _USUAL_REQUESTS))
    bits = BITS[subject.rounding] if subject.rounding else 16
    return {requests: serving.tokens_per_second(subject.size, requests, bits) for requests in (1, batch)}
