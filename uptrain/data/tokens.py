"""Tokenise documents, and set some aside."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from uptrain.data.chats import ChatForm, chat_text
from uptrain.data.chats import opening_ids as opening_ids
from uptrain.data.faults import OnFault, refuse
from uptrain.data.records import Chat, Document
from uptrain.errors import UserError

Tokens = NDArray[np.int32]

HELD_OUT_TOKENS = 4096
MIN_TOKENS = 20
IGNORED = 2**30
"""Added to the id of a token that is read, but that no loss is taken on."""
_HELD_OUT_ONE_IN = 10
# A tokenizer needs about a hundred times a text's size in memory, so longer documents are cut.
_PIECE_CHARACTERS = 200_000


def rendered(document: Document, tokenizer: PreTrainedTokenizerBase, **template_options: Any) -> str:
    if isinstance(document, tuple):
        return str(tokenizer.decode(_checked(document, tokenizer)))
    if isinstance(document, Chat):
        where = document.where
        if not tokenizer.chat_template:
            raise UserError(f"{where}: this is a chat, but the model has no chat template. Give it plain text.")
        try:
            document = chat_text(document.turns, tokenizer, tools=document.tools, **template_options)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
    # JSON can hold half of a surrogate pair, which tokenizers reject.
    return document.encode(errors="replace").decode()


def tokenised(
    documents: Iterable[Document],
    tokenizer: PreTrainedTokenizerBase,
    on_fault: OnFault = refuse,
    assistant_only: bool = False,
) -> Iterator[Tokens]:
    """With `assistant_only`, all else in a chat is marked as IGNORED."""
    form = ChatForm.of(tokenizer) if assistant_only else None
    opening = opening_ids(tokenizer)
    closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    apart = (tuple, Chat) if form else (tuple,)
    for kind, run in groupby(documents, key=lambda document: isinstance(document, apart) and type(document)):
        if kind is tuple:
            yield from (np.array(ids, dtype=np.int32) for _, ids in _each(_checked, run, tokenizer, on_fault))
            continue
        if form and kind is Chat:
            for _, pieces in _each(partial(_only_answers, form), run, tokenizer, on_fault):
                yield from pieces
            continue
        for batch in _batches(_each(rendered, run, tokenizer, on_fault)):
            encoded = tokenizer([text for text, _ in batch], add_special_tokens=False, verbose=False).input_ids
            for ids, (_, is_chat) in zip(encoded, batch, strict=True):
                # A chat template writes its own special tokens, and some corpora have theirs already.
                start, end = (
                    [] if is_chat or has == wanted else wanted
                    for has, wanted in ((ids[:1], opening), (ids[-1:], closing))
                )
                yield np.array([*start, *ids, *end], dtype=np.int32)


def _only_answers(form: ChatForm, chat: Any, tokenizer: PreTrainedTokenizerBase) -> list[Tokens]:
    """transformers' own mask needs tags in the template, which few have."""
    text = rendered(chat, tokenizer)
    is_answer, answers = np.zeros(len(text), dtype=bool), form.answers_in(text)
    if not answers and any(turn["role"] == "assistant" for turn in chat.turns):
        raise UserError(f"{chat.where}: no answer follows a user's turn, so --assistant-only finds nothing to learn.")
    for start, stop in answers:
        is_answer[start:stop] = True
    pieces = []
    for start in range(0, len(text), _PIECE_CHARACTERS):
        piece = text[start : start + _PIECE_CHARACTERS]
        encoded = tokenizer(piece, add_special_tokens=False, verbose=False, return_offsets_mapping=True)
        # A token's last character decides, since its first may be a space that belongs to the template.
        lasts = [start + max(first, stop - 1) for first, stop in encoded.offset_mapping]
        pieces.append(ignoring(np.array(encoded.input_ids), ~is_answer.take(lasts, mode="clip")))
    return pieces


def ignoring(ids: Tokens, which: NDArray[np.bool_]) -> Tokens:
    return (ids + IGNORED * which).astype(np.int32)


def _each[Result](
    read: Callable[[Document, PreTrainedTokenizerBase], Result],
    documents: Iterable[Document],
    tokenizer: PreTrainedTokenizerBase,
    on_fault: OnFault,
) -> Iterator[tuple[Document, Result]]:
    for document in documents:
        try:
            yield document, read(document, tokenizer)
        except UserError as fault:
            on_fault(fault, "a record")


def _checked(ids: Any, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    if min(ids) < 0 or max(ids) >= len(tokenizer):
        raise UserError(
            f"In the record that starts {list(ids[:8])}, the token ids run from {min(ids)} to {max(ids)}, "
            f"but the model has {len(tokenizer)} tokens."
        )
    return list(ids)


def take(documents: Iterator[Tokens], tokens: int) -> Iterator[Tokens]:
    """Whole documents, until there are `tokens` tokens or no more documents."""
    while tokens > 0 and (document := next(documents, None)) is not None:
        tokens -= len(document)
        yield document


@dataclass(frozen=True)
class Split:
    held_out: list[Tokens]
    rest: Iterator[Tokens]
    barred: set[bytes]
    """The documents that were held out, whole or in part. No copy of them is in `rest`."""


def without(barred: set[bytes], documents: Iterator[Tokens]) -> Iterator[Tokens]:
    return (document for document in documents if document.tobytes() not in barred)


def hold_out(documents: Iterator[Tokens], name: str) -> Split:
    """The split depends on the data alone, so what `convert` holds out is what `train` holds out."""
    head = list({doc.tobytes(): doc for doc in take(documents, _HELD_OUT_ONE_IN * HELD_OUT_TOKENS)}.values())
    size = sum(map(len, head))
    if size < MIN_TOKENS:
        raise UserError(f"{name} has only {size} tokens of distinct text. At least {MIN_TOKENS} are needed.")
    wanted = min(HELD_OUT_TOKENS, size // _HELD_OUT_ONE_IN)
    rest = iter(head)
    held_out = list(take(rest, wanted))
    barred = {document.tobytes() for document in held_out}
    # One long document may be most of the data, so the part of it that isn't needed goes back.
    spare = sum(map(len, held_out)) - wanted
    returned = []
    if spare > wanted:
        held_out[-1], tail = np.split(held_out[-1], [-spare])
        returned.append(tail)
    return Split(held_out, chain(returned, rest, without(barred, documents)), barred)


def _batches(texts: Iterable[tuple[Document, str]]) -> Iterator[list[tuple[str, bool]]]:
    """Pieces of text, each with whether it is from a chat."""
    batch: list[tuple[str, bool]] = []
    size = 0
    for document, text in texts:
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            batch.append((piece, not isinstance(document, str)))
            size += len(piece)
            if size >= _PIECE_CHARACTERS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
