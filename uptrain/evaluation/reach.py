"""The context that a verdict is for, and how much of it this hardware can test."""

from collections.abc import Callable

from uptrain.checkpoint.config import context_of, has_sinks, longest_context_of
from uptrain.errors import UserError
from uptrain.evaluation.perplexity import MOST_TOKENS_SCORED, WINDOW
from uptrain.evaluation.subject import Subject
from uptrain.report.results import Reach
from uptrain.runtime.hardware import free_memory

_SHARE_OF_FREE_MEMORY = 0.8
# About three minutes for one text at 100 GFLOP/s. A count, and not a timing, so that reruns ask the same questions.
_MOST_FLOPS_ON_CPU = 2 * 10**13
# What one block holds at once for a token, in multiples of the hidden size. Most is three tensors as wide as the MLP.
_ACTIVATIONS = 24


def reach_of(subjects: list[Subject], asked: int | None) -> Reach:
    """A context that the user asked for is tested however long that takes."""
    own, most = (min(of(subject.checkpoint.config) for subject in subjects) for of in (context_of, longest_context_of))
    if asked and asked > most:
        raise UserError(f"--context {asked} is more than the models' context of {most} tokens.")
    made_for = [stage.settings.get("context") or own for subject in subjects if (stage := subject.conversion)]
    context = asked or min(most, max(made_for, default=own))
    limits = {
        "max_model_len": min(context, *(subject.max_length for subject in subjects)),
        "memory": longest_in_memory(subjects, context),
    }
    if subjects[0].launch.device.type == "cpu" and not asked:
        limits["time"] = _longest(context, lambda n: all(_flops(each, n) <= _MOST_FLOPS_ON_CPU for each in subjects))
    limit = min(limits, key=limits.__getitem__)
    return Reach(context=context, longest=limits[limit], limit=limit if limits[limit] < context else None)


def longest_in_memory(subjects: list[Subject], context: int) -> int:
    room = _SHARE_OF_FREE_MEMORY * free_memory(subjects[0].launch.device)
    return _longest(context, lambda tokens: all(_bytes(subject, tokens) <= room for subject in subjects))


def _longest(context: int, fits: Callable[[int], bool]) -> int:
    """The context, or a power of two below it."""
    while context > WINDOW and not fits(context):
        context = 1 << (context - 1).bit_length() - 1
    return context


def _flops(subject: Subject, tokens: int) -> int:
    return tokens * (2 * subject.size.parameters + subject.size.attention_flops(tokens // 2))


def _bytes(subject: Subject, tokens: int) -> float:
    """On each device, to read one text."""
    size, width = subject.size, subject.dtype.itemsize
    # Recall copies a prompt's cache for each question, and windowed layers free nothing until they next grow.
    caches = 2 * tokens * size.cached_values(1) * width
    logits = MOST_TOKENS_SCORED * subject.checkpoint.config.get_text_config().vocab_size * (width + 8)
    # Without sinks, windowed layers run under transformers' own attention, with a square mask in two dtypes.
    is_masked = not has_sinks(subject.checkpoint.config)
    mask = (2 + width) * tokens**2 if is_masked and any(window and window < tokens for window in size.windows) else 0
    return (subject.weight_bytes + caches) / subject.gpus + _ACTIVATIONS * tokens * size.hidden * width + logits + mask
