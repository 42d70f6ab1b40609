"""A batch of text for a decoder."""

from dataclasses import dataclass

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

    @classmethod
    def joined(cls, parts: "list[Packed]") -> "Packed":
        return cls(
            *map(torch.cat, zip(*((part.token_ids, part.positions, part.labels) for part in parts), strict=True))
        )

    def to(self, device: torch.device) -> "Packed":
        return Packed(self.token_ids.to(device), self.positions.to(device), self.labels.to(device))
