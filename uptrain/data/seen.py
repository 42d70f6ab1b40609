"""Hashes by which the text that a model learned from is recognised later, in any format and in part.

Every stretch of a text's characters, without spaces and case, has a hash. Those below a bound are its marks. Whether
a stretch is a mark depends on nothing around it, so a copy has the same marks however it is cut, ordered or wrapped.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from uptrain.checkpoint.location import SEEN
from uptrain.data.store import unmarked
from uptrain.data.tokens import Tokens
from uptrain.errors import UserError, one_line

Hashes = NDArray[np.uint64]

FORMAT_VERSION = 1
# About nine words of English, which two texts seldom share by chance.
STRETCH_CHARACTERS = 40
# One stretch in 16. With all of them, the text could be spelled out again a character at a time.
_WIDEST_BOUND = 2**64 // 16
# 32 MB. Past about 17M tokens the bound falls instead.
_MOST_MARKS = 2**22
_TOKENS_AT_ONCE = 2**20
_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2^64.


class Hasher:
    """Hashes the text in one tokenizer's tokens without decoding, which is too slow for billions."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        ids, special = list(range(len(tokenizer))), set(tokenizer.all_special_ids)
        texts = tokenizer.batch_decode([[each] for each in ids])
        # A part of a character decodes to U+FFFD whichever it is, so it keeps the token's own spelling.
        pieces = [
            "" if each in special else token if "\ufffd" in text else "".join(text.lower().split())
            for each, token, text in zip(ids, tokenizer.convert_ids_to_tokens(ids), texts, strict=True)
        ]
        self.lengths = np.array([len(piece) for piece in pieces])
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._characters = np.frombuffer("".join(pieces).encode("utf-32-le"), "<u4")

    def hashes(self, ids: Tokens) -> Hashes:
        """Of the stretch that starts at each character."""
        ids = ids[ids < len(self.lengths)]  # A model can write the ids that pad its embedding.
        lengths = self.lengths[ids]
        shifts = np.repeat(self._starts[ids] - (np.cumsum(lengths) - lengths), lengths)
        return _rolling_hashes(self._characters[shifts + np.arange(len(shifts))])


@dataclass(frozen=True)
class Seen:
    marks: Hashes
    """Sorted."""
    bound: int = _WIDEST_BOUND

    @classmethod
    def in_tokens(cls, ids: Tokens, hasher: Hasher) -> Seen:
        """`ids` may be a store's, with its marks."""
        seen = cls.nothing()
        for start in range(0, len(ids), _TOKENS_AT_ONCE):
            some = ids[start : start + _TOKENS_AT_ONCE + STRETCH_CHARACTERS]
            hashes = hasher.hashes(unmarked(some))
            seen |= cls(np.sort(hashes[seen.are_marks(hashes)]), seen.bound)
        return seen

    @classmethod
    def nothing(cls) -> Seen:
        return cls(np.zeros(0, np.uint64))

    @classmethod
    def by(cls, folder: Path) -> Seen:
        """What the checkpoint in `folder` was fitted or trained on."""
        return cls.read(folder / SEEN) if (folder / SEEN).exists() else cls.nothing()

    @classmethod
    def read(cls, file: Path) -> Seen:
        try:
            with np.load(file) as stored:
                if stored["format_version"] != FORMAT_VERSION:
                    raise UserError(f"{file} has format version {stored['format_version']}. Upgrade uptrain.")
                return cls(stored["marks"], int(stored["bound"]))
        except (ValueError, KeyError, EOFError, BadZipFile) as error:
            raise UserError(f"{file} is damaged ({one_line(error)}). Copy it again.") from None

    @classmethod
    def in_any(cls, parts: Iterable[Seen]) -> Seen:
        seen = cls.nothing()
        for part in parts:
            seen |= part
        return seen

    def write_into(self, checkpoint: Path) -> None:
        if self:
            self.write(checkpoint / SEEN)

    def write(self, file: Path) -> None:
        pending = file.with_name(f"{file.name}.new")
        with pending.open("wb") as stream:
            np.savez(stream, format_version=FORMAT_VERSION, marks=self.marks, bound=np.uint64(self.bound))
        pending.replace(file)

    def __or__(self, other: Seen) -> Seen:
        # A stable sort merges two sorted runs in one pass, where `np.union1d` would start afresh.
        marks, bound = np.sort(np.concatenate([self.marks, other.marks]), kind="stable"), min(self.bound, other.bound)
        wanted = marks < np.uint64(bound)
        wanted[1:] &= marks[1:] != marks[:-1]
        marks = marks[wanted]
        return Seen(marks[:_MOST_MARKS], int(marks[_MOST_MARKS]) if len(marks) > _MOST_MARKS else bound)

    def __bool__(self) -> bool:
        return len(self.marks) > 0

    @property
    def spacing(self) -> int:
        """The characters from one mark to the next, on average."""
        return 2**64 // self.bound

    def are_marks(self, hashes: Hashes) -> NDArray[np.bool_]:
        return hashes < np.uint64(self.bound)

    def has(self, marks: Hashes) -> NDArray[np.bool_]:
        return np.searchsorted(self.marks, marks, "right") > np.searchsorted(self.marks, marks)


def _rolling_hashes(characters: NDArray[np.uint32]) -> Hashes:
    """Rabin and Karp's, for all stretches at once: each is a difference of two running sums, scaled back."""
    powers, inverses = (np.full(len(characters), base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64)))
    sums = np.concatenate([np.zeros(1, np.uint64), (characters * powers).cumsum()])
    stretches = sums[STRETCH_CHARACTERS:] - sums[:-STRETCH_CHARACTERS]
    # The product makes the high bits, which the bound tests, depend on the first character too.
    return stretches * inverses[: len(stretches)] * np.uint64(_BASE)
