"""A batch of text for a decoder."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from random import Random

import torch
from torch import Tensor

NO_LABEL = -100


@dataclass(frozen=True)
class Packed:
    """Sequences laid end to end, without padding. Each tensor is [tokens]."""

    token_ids: Tensor
    positions: Tensor
    """Restart at 0 wherever a document or a sequence begins."""
    labels: Tensor
    """The next token, or NO_LABEL where that belongs to another document."""
    answers: Tensor
    """Which tokens predict a drill's answer."""
    ignored: Tensor = field(default_factory=lambda: torch.zeros(0))
    """Which tokens predict one that no loss is taken on. They have no label either. By default there are none."""

    def __post_init__(self) -> None:
        if not self.ignored.numel():
            object.__setattr__(self, "ignored", torch.zeros_like(self.answers, dtype=torch.bool))

    @classmethod
    def document(cls, token_ids: Tensor, is_answer: Tensor | None = None) -> Packed:
        ids, answers = token_ids.long(), torch.zeros(len(token_ids), dtype=torch.bool)
        if is_answer is not None:
            answers[:-1] = is_answer[1:]
        return cls(ids, torch.arange(len(ids)), torch.cat([ids[1:], ids.new_tensor([NO_LABEL])]), answers)

    @classmethod
    def joined(cls, parts: list[Packed]) -> Packed:
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def to(self, device: torch.device) -> Packed:
        return Packed(*(tensor.to(device) for tensor in vars(self).values()))

    def opened_by(self, opening: list[int]) -> Packed:
        """Most sequences start inside a document. BOS replaces their first token, which the one before predicts."""
        return replace(self, token_ids=torch.cat([self.token_ids.new_tensor(opening), self.token_ids[len(opening) :]]))

    def with_jump(self, context: int, random: Random, at_least: float = 0) -> Packed:
        """A gap in the positions, somewhere in the middle, stands in for a long document. `at_least` is a share."""
        length, documents = len(self.positions), (self.positions == 0).cumsum(0)
        room = max(0, context - length)
        # Half are spread evenly, to reach the context's end, and half by ratio, to cover the shorter distances.
        gap = random.uniform(0, room) if random.random() < 0.5 else room ** random.uniform(0.6, 1)
        cut = max(1, random.randint(2 * length // 5, length // 2))
        after = (torch.arange(length) >= cut) & (documents == documents[cut - 1])
        return replace(self, positions=self.positions + after * int(max(gap, at_least * room)))


def with_long_jumps(held_out: Iterable[object], context: int, seed: int) -> list[Packed]:
    """In every other window, since a short text shows nothing of what a sliding window loses."""
    random, windows = Random(seed), [each for each in held_out if isinstance(each, Packed)]
    windows[::2] = [each.with_jump(context, random, at_least=0.9) for each in windows[::2]]
    return windows
