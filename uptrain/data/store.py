"""Tokens on disk, read as packed sequences in an order that depends only on the seed."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from uptrain.data.packed import NO_LABEL, Packed
from uptrain.data.tokens import IGNORED, Tokens
from uptrain.runtime.digests import file_digest

# Version 1 is the same, but never has an IGNORED token.
FORMAT_VERSION = 2


def write_store(folder: Path, documents: Iterable[Tokens]) -> None:
    """Little-endian int32 ids. A document's first id is stored as its complement, which marks the boundary."""
    folder.mkdir(exist_ok=True)
    digest = hashlib.sha256()
    with (folder / "tokens.bin").open("wb") as stream:
        for document in documents:
            marked = document.astype("<i4")
            marked[0] = ~marked[0]
            stream.write(marked.data)
            digest.update(marked.data)
    (folder / "store.json").write_text(json.dumps({"format_version": FORMAT_VERSION, "sha256": digest.hexdigest()}))


def unmarked(marked: Tokens) -> Tokens:
    """The ids alone, from what a store holds."""
    return _uncomplemented(marked) % IGNORED


def _uncomplemented(marked: Tokens) -> Tokens:
    return np.where(marked < 0, ~marked, marked)


def is_intact(folder: Path) -> bool:
    try:
        return file_digest(folder / "tokens.bin").hex() == TokenStore(folder).fingerprint
    except FileNotFoundError, ValueError, KeyError:
        return False


class TokenStore:
    def __init__(self, folder: Path) -> None:
        self.fingerprint: str = json.loads((folder / "store.json").read_text())["sha256"]
        self.marked = np.memmap(folder / "tokens.bin", dtype="<i4", mode="r")

    def __len__(self) -> int:
        return len(self.marked)

    @property
    def ids(self) -> Tokens:
        """All of them, in memory."""
        return unmarked(self.marked)

    @property
    def document_starts(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.marked < 0)

    @property
    def ignores_some(self) -> bool:
        return bool(self.marked.max() >= IGNORED)

    def shuffled(self, sequence: int, length: int, seed: int, starts: Sequence[int] | None = None) -> Packed:
        """One sequence of an endless stream in which each pass over the store has its own order."""
        starts = starts or range(0, len(self), length)
        epoch, place = divmod(sequence, len(starts))
        return self.packed([starts[_order(len(starts), seed, epoch)[place]]], length)

    def starts_for_whole_documents(self, length: int, opening: Sequence[int]) -> list[int]:
        """The document that one sequence cuts short opens the next, so each that fits in a sequence is seen whole."""
        documents, wanted = self.document_starts, 0
        starts: list[int] = []
        while not starts or starts[-1] + length < len(self):
            # BOS will replace the first token, which must not be one that the document needs.
            starts.append(wanted - any(bos != unmarked(self.marked[wanted]) for bos in opening))
            cut = int(documents[np.searchsorted(documents, starts[-1] + length, "right") - 1])
            wanted = cut if cut > wanted else starts[-1] + length
        return starts

    def packed(self, starts: Iterable[int], length: int) -> Packed:
        """A sequence that passes the end of the store continues at its start."""
        offsets = np.arange(length + 1)
        marked = np.asarray(self.marked[(np.array(list(starts))[:, None] + offsets) % len(self)])
        begins, ignored, ids = marked < 0, _uncomplemented(marked) >= IGNORED, unmarked(marked).astype(np.int64)
        positions = offsets - np.maximum.accumulate(offsets * begins, axis=1)
        labels = np.where(begins | ignored, NO_LABEL, ids)[:, 1:]
        parts = ids[:, :-1], positions[:, :-1], labels, np.zeros_like(labels, dtype=bool), ignored[:, 1:]
        return Packed(*(torch.from_numpy(rows.flatten()) for rows in parts))


@lru_cache(maxsize=64)
def _order(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(size)
