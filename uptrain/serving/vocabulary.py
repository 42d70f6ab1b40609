"""A tokenizer as llama.cpp wants it."""

import re

import gguf
from transformers import PreTrainedTokenizerBase

from uptrain.checkpoint.gguf_tokenizers import SPACE, splitter_and_merges
from uptrain.data.tokens import opening_ids
from uptrain.runtime.progress import log

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerBase, size: int, stops: list[int]) -> None:
    """`size` is the embedding's, which is often padded beyond the tokenizer's."""
    splitter, merges = splitter_and_merges(tokenizer)
    by_id = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [by_id.get(number, f"[unused {number}]") for number in range(size)]
    kinds = [gguf.TokenType.NORMAL if number in by_id else gguf.TokenType.UNUSED for number in range(size)]
    for number, added in tokenizer.added_tokens_decoder.items():
        if number < size:
            kinds[number] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED

    if splitter:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        # SentencePiece joins whichever neighbours make the piece with the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(SPACE))
        kinds = [gguf.TokenType.BYTE if _BYTE.fullmatch(t) else kind for t, kind in zip(tokens, kinds, strict=True)]
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_bos_token(bool(opening_ids(tokenizer)))
    for role in ("bos", "eos", "unk", "pad"):
        if (number := getattr(tokenizer, f"{role}_token_id")) is not None and number < size:
            getattr(writer, f"add_{role}_token_id")(number)
    # llama.cpp also stops at an end of turn and an end of message, and has no place for more.
    others = [number for number in dict.fromkeys(stops) if number != tokenizer.eos_token_id and number < size]
    for add, number in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(number)
    if others[2:]:
        log.warning("GGUF holds three stop tokens, so llama.cpp may not stop at the ids %s.", others[2:])
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())
