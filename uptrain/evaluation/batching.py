"""Batches hold a number of tokens, so that long questions go a few at a time and short ones many."""

from collections.abc import Sequence

import torch

# Scoring a choice keeps logits for every token, 2.3 GiB for each 4,096 at a vocabulary of 152k. Writing keeps none.
_TOKENS_READ, _TOKENS_WRITTEN = 8192, 16_384
_MOST_QUESTIONS = {"cpu": 8, "cuda": 64}


def by_batch_size(
    lengths: Sequence[int], writes: bool, device: torch.device, asked: int | None = None
) -> dict[int, list[int]]:
    """The questions' numbers, longest first, under the size of their batches. `asked` is the user's own size."""
    # On a CPU, batching speeds up generation, but one long prompt already fills the processor.
    most = 1 if device.type == "cpu" and not writes else _MOST_QUESTIONS[device.type]
    groups: dict[int, list[int]] = {}
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        fit = max(1, (_TOKENS_WRITTEN if writes else _TOKENS_READ) // max(1, lengths[number]))
        groups.setdefault(asked or min(most, 1 << fit.bit_length() - 1), []).append(number)
    return groups
