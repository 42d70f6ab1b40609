"""Tokenise documents, and set some aside."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from uptrain.errors import UserError

Tokens = NDArray[np.int32]

HELD_OUT_TOKENS = 4096
MIN_TOKENS = 20
_HELD_OUT_ONE_IN = 10
# A tokenizer needs about a hundred times a text's size in memory, so longer documents are cut.
_PIECE_CHARACTERS = 200_000


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The BOS token, if this tokenizer starts each text with one."""
    return [tokenizer.bos_token_id] if tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id] else []


def tokenised(texts: Iterable[str], tokenizer: PreTrainedTokenizerBase) -> Iterator[Tokens]:
    opening = opening_ids(tokenizer)
    closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for batch in _batches(texts):
        for ids in tokenizer(batch, add_special_tokens=False, verbose=False).input_ids:
            yield np.array([*opening, *ids, *closing], dtype=np.int32)


def take(documents: Iterator[Tokens], tokens: int) -> Iterator[Tokens]:
    """Whole documents, until there are `tokens` tokens or no more documents."""
    while tokens > 0 and (document := next(documents, None)) is not None:
        tokens -= len(document)
        yield document


def hold_out(documents: Iterator[Tokens], name: str) -> tuple[list[Tokens], Iterator[Tokens]]:
    """Split into held-out documents and the rest, from which their duplicates are dropped.

    The split depends on the data alone, so what `convert` holds out is what `train` holds out.
    """
    head = list({doc.tobytes(): doc for doc in take(documents, _HELD_OUT_ONE_IN * HELD_OUT_TOKENS)}.values())
    size = sum(map(len, head))
    if size < MIN_TOKENS:
        raise UserError(f"{name} has only {size} tokens of distinct text. At least {MIN_TOKENS} are needed.")
    wanted = min(HELD_OUT_TOKENS, size // _HELD_OUT_ONE_IN)
    rest = iter(head)
    held_out = list(take(rest, wanted))
    seen = {document.tobytes() for document in held_out}
    # One long document may be most of the data, so the part of it that isn't needed goes back.
    spare = sum(map(len, held_out)) - wanted
    returned = []
    if spare > wanted:
        held_out[-1], tail = np.split(held_out[-1], [-spare])
        returned.append(tail)
    return held_out, chain(returned, rest, (doc for doc in documents if doc.tobytes() not in seen))


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        for start in range(0, len(text), _PIECE_CHARACTERS):
            batch.append(text[start : start + _PIECE_CHARACTERS])
            size += len(batch[-1])
            if size >= _PIECE_CHARACTERS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
