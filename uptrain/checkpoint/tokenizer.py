"""Mend a tokenizer that, as transformers loads it, would give a model the wrong ids."""

import json
from pathlib import Path

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from uptrain.errors import UserError
from uptrain.runtime.progress import warn_once


def order_merges_by_score(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """From a lone tokenizer.model, transformers ranks merges by id. Llama's runs of spaces then join too early."""
    file = folder / "tokenizer.model"
    if (folder / "tokenizer.json").exists() or not file.exists() or not tokenizer.is_fast:
        return
    try:
        pieces = SentencePieceProcessor(str(file))
    except OSError, RuntimeError:  # Llama 3 keeps tiktoken's ranks under that name.
        return
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    if definition["model"]["type"] == "BPE":
        scores = {pieces.id_to_piece(number): pieces.get_score(number) for number in range(len(pieces))}
        definition["model"]["merges"].sort(key=lambda pair: -scores.get("".join(pair), 0))
        tokenizer.backend_tokenizer.model = Tokenizer.from_str(json.dumps(definition)).model


def within_embedding(tokenizer: PreTrainedTokenizerBase, rows: int, name: str) -> PreTrainedTokenizerBase:
    """Without tokens that were added after the weights were made, such as a late <pad>. Text spells those out."""
    beyond = {token for token, number in tokenizer.get_vocab().items() if number >= rows}
    if not beyond:
        return tokenizer
    problem = f"The tokenizer of {name} has {len(beyond):,} token(s) beyond the {rows:,} of its embedding"
    definition = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else None
    essential = {tokenizer.bos_token, tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(tokenizer("").input_ids)}
    if not definition or len(definition["model"]["vocab"]) > rows or beyond & essential:
        raise UserError(f"{problem}, such as {min(beyond)}. Restore the tokenizer that came with these weights.")
    warn_once(f"{problem}, such as {min(beyond)}. They are read as ordinary text.")
    definition["added_tokens"] = [token for token in definition["added_tokens"] if token["id"] < rows]
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(definition | {"padding": None})),
        chat_template=tokenizer.chat_template,
        clean_up_tokenization_spaces=tokenizer.clean_up_tokenization_spaces,
        **{role: token for role, token in tokenizer.special_tokens_map.items() if token not in [*beyond]},
    )
