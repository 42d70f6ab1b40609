"""Tokens on disk, read as packed sequences in an order that depends only on the seed."""

import hashlib
import json
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from uptrain.data.packed import NO_LABEL, Packed
from uptrain.data.tokens import Tokens
from uptrain.runtime.digests import file_digest

FORMAT_VERSION = 1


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


def is_intact(folder: Path) -> bool:
    try:
        return file_digest(folder / "tokens.bin").hex() == TokenStore(folder).fingerprint
    except (FileNotFoundError, ValueError, KeyError):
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
        return np.where(self.marked < 0, ~self.marked, self.marked)

    def shuffled(self, sequence: int, length: int, seed: int) -> Packed:
        """One sequence of an endless stream in which each pass over the store has its own order."""
        per_epoch = -(-len(self) // length)
        epoch, place = divmod(sequence, per_epoch)
        return self.packed([_order(per_epoch, seed, epoch)[place] * length], length)

    def packed(self, starts: Iterable[int], length: int) -> Packed:
        """A sequence that passes the end of the store continues at its start."""
        offsets = np.arange(length + 1)
        marked = np.asarray(self.marked[(np.array(list(starts))[:, None] + offsets) % len(self)], dtype=np.int64)
        begins = marked < 0
        ids = np.where(begins, ~marked, marked)
        positions = offsets - np.maximum.accumulate(offsets * begins, axis=1)
        labels = np.where(begins, NO_LABEL, ids)[:, 1:]
        parts = ids[:, :-1], positions[:, :-1], labels, np.zeros_like(labels, dtype=bool)
        return Packed(*(torch.from_numpy(rows.flatten()) for rows in parts))


@lru_cache(maxsize=64)
def _order(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(size)
