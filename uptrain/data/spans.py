"""Span corruption, the task that T5 was pre-trained on (Raffel et al. 2020)."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from uptrain.data.packed import NO_LABEL, Packed
from uptrain.errors import UserError

_SHARE_REMOVED, _USUAL_SPAN, _SENTINELS = 0.15, 3, 100


@dataclass(frozen=True)
class Corrupted:
    """One row for each document, padded with NO_LABEL."""

    token_ids: Tensor
    """The text, with a sentinel in place of each span."""
    targets: Tensor
    """Each sentinel, followed by its span."""
    start: int

    @property
    def labelled(self) -> Tensor:
        return self.targets != NO_LABEL

    @property
    def labels(self) -> Tensor:
        return self.targets[self.labelled]

    @property
    def inputs(self) -> dict[str, Tensor]:
        """For the model."""
        shifted = torch.nn.functional.pad(self.targets[:, :-1], (1, 0), value=self.start)
        return {
            "input_ids": self.token_ids.clamp(min=0),
            "attention_mask": (self.token_ids != NO_LABEL).long(),
            "decoder_input_ids": shifted.clamp(min=0),
        }

    def to(self, device: torch.device) -> Corrupted:
        return replace(self, token_ids=self.token_ids.to(device), targets=self.targets.to(device))


Batch = Packed | Corrupted


class SpanCorruption:
    """A document's spans depend on its tokens alone, so every model and every process meets the same task."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
        if tokenizer.eos_token_id is None:
            raise UserError("Span corruption needs a tokenizer with an EOS token. Restore the model's own.")
        self._end, self._start = tokenizer.eos_token_id, getattr(config, "decoder_start_token_id", None) or 0
        # Where they have no names, T5's sentinels count down from the end of the vocabulary.
        vocabulary = tokenizer.get_vocab()
        self._sentinels = [vocabulary.get(f"<extra_id_{n}>", len(vocabulary) - 1 - n) for n in range(_SENTINELS)]

    def __call__(self, documents: Iterable[list[int]]) -> Corrupted:
        inputs, targets = (
            pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=NO_LABEL)
            for rows in zip(*map(self._corrupted, documents), strict=True)
        )
        return Corrupted(inputs, targets, self._start)

    def of_packed(self, batch: Packed) -> Corrupted:
        starts = (batch.positions == 0).nonzero()[1:, 0]
        return self(document.tolist() for document in batch.token_ids.tensor_split(starts))

    def _corrupted(self, ids: list[int]) -> tuple[list[int], list[int]]:
        ids = ids[:-1] if len(ids) > 1 and ids[-1] == self._end else ids
        random = np.random.default_rng(zlib.crc32(np.array(ids, dtype="<i4").tobytes()))
        removed = max(1, round(_SHARE_REMOVED * len(ids)))
        spans = min(_SENTINELS, max(1, round(removed / _USUAL_SPAN)))

        def lengths(total: int) -> list[int]:
            cuts = np.sort(random.permutation(np.arange(1, total))[: spans - 1])
            return np.diff([0, *cuts, total]).tolist()

        inputs, targets, place = [], [], 0
        for sentinel, kept, span in zip(self._sentinels, lengths(len(ids) - removed), lengths(removed), strict=False):
            inputs += [*ids[place : place + kept], sentinel]
            place += kept + span
            targets += [sentinel, *ids[place - span : place]]
        return [*inputs, self._end], [*targets, self._end]
