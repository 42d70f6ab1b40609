"""A tokenizer as llama.cpp wants it, which runs its own code for each kind that it knows."""

import json
import re
from typing import Any

import gguf
from transformers import PreTrainedTokenizerBase

from uptrain.data.tokens import opening_ids
from uptrain.errors import UserError
from uptrain.runtime.progress import log

_SPACE = "▁"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each way of splitting text before byte-level merges.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
    (_WORDS.replace("DIGITS", r"\p{N}"),): "qwen2",
}


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerBase, size: int, stops: list[int]) -> None:
    """`size` is the embedding's, which is often padded beyond the tokenizer's."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    if definition.get("model", {}).get("type") != "BPE":
        raise UserError("GGUF export takes BPE tokenizers, byte-level or SentencePiece's, and this is another kind.")
    by_id = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [by_id.get(number, f"[unused {number}]") for number in range(size)]
    kinds = [gguf.TokenType.NORMAL if number in by_id else gguf.TokenType.UNUSED for number in range(size)]
    for number, added in tokenizer.added_tokens_decoder.items():
        if number < size:
            kinds[number] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    merges, steps = definition["model"]["merges"], _steps(definition["pre_tokenizer"])

    if any(step["type"] == "ByteLevel" for step in steps):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter(steps))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        if _SPACE not in json.dumps([definition["normalizer"], steps], ensure_ascii=False):
            raise UserError("This BPE tokenizer is neither byte-level nor SentencePiece's, so llama.cpp can't run it.")
        # SentencePiece joins whichever neighbours make the piece with the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(_SPACE))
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


def _steps(splitter: dict[str, Any] | None) -> list[dict[str, Any]]:
    return splitter.get("pretokenizers", [splitter]) if splitter else []


def _splitter(steps: list[dict[str, Any]]) -> str:
    splits = tuple(
        step["pattern"].get("Regex") if step["type"] == "Split" else step["type"]
        for step in steps
        if step.get("use_regex", True)
    )
    is_unusual = any(step.get("add_prefix_space") or step.get("individual_digits") is False for step in steps)
    if splits not in _SPLITTERS or is_unusual:
        raise UserError(
            "This tokenizer splits text unlike GPT-2's, SmolLM's, Llama 3's and Qwen2's, so llama.cpp would give the "
            "model other tokens. Try llama.cpp's own converter, which knows more of them."
        )
    return _SPLITTERS[splits]
