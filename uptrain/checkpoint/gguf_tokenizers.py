"""Which tokenizers can be exported to llama.cpp, which runs its own code for each kind that it knows."""

import json
from typing import Any

from transformers import PreTrainedTokenizerBase

from uptrain.checkpoint.loading import load_tokenizer
from uptrain.checkpoint.reader import Checkpoint
from uptrain.errors import UserError
from uptrain.settings import Server

SPACE = "▁"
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


def require_tokenizer_for(server: Server, source: Checkpoint) -> None:
    """The other servers run the checkpoint's own."""
    if server == "llama.cpp":
        splitter_and_merges(load_tokenizer(source))


def splitter_and_merges(tokenizer: PreTrainedTokenizerBase) -> tuple[str | None, list[list[str]]]:
    """SentencePiece has no splitter. Raises UserError if llama.cpp would give the model other tokens."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    if definition.get("model", {}).get("type") != "BPE":
        raise UserError("GGUF export takes BPE tokenizers, byte-level or SentencePiece's, and this is another kind.")
    merges, steps = definition["model"]["merges"], _steps(definition["pre_tokenizer"])
    if any(step["type"] == "ByteLevel" for step in steps):
        return _splitter(steps), merges
    if SPACE not in json.dumps([definition["normalizer"], steps], ensure_ascii=False):
        raise UserError("This BPE tokenizer is neither byte-level nor SentencePiece's, so llama.cpp can't run it.")
    return None, merges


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
            "model other tokens. Its own converter knows more of them, but is safe only for pooled models, not fits."
        )
    return _SPLITTERS[splits]
