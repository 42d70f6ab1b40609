"""Prepare the tokens that a run trains on, and those it holds out."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from uptrain.checkpoint.loading import load_model
from uptrain.checkpoint.reader import Checkpoint
from uptrain.data.generated import generate_documents
from uptrain.data.sources import documents
from uptrain.data.store import TokenStore, write_store
from uptrain.data.tokens import HELD_OUT_TOKENS, Tokens, hold_out, take, tokenised
from uptrain.folders import staged
from uptrain.hardware import best_device, inference_dtype
from uptrain.progress import log, progress_bar
from uptrain.settings import SELF, TrainSettings
from uptrain.training.schedule import Schedule


@dataclass(frozen=True)
class Corpus:
    training: TokenStore
    held_out: TokenStore

    @classmethod
    def open(cls, folder: Path) -> "Corpus":
        return cls(TokenStore(folder / "training"), TokenStore(folder / "held-out"))


def write_corpus(
    folder: Path,
    settings: TrainSettings,
    schedule: Schedule,
    tokenizer: PreTrainedTokenizerBase,
    source: Checkpoint | None,
) -> None:
    """Read no further into the data than the budget reaches."""
    with staged(folder, folder.parent) as staging:
        if settings.data == SELF:
            assert source
            device = best_device()
            writer = load_model(source, inference_dtype(source.dtype, device), device)
            length, seed = schedule.seq_len, settings.seed
            write_store(
                staging / "held-out",
                generate_documents(
                    writer, tokenizer, min(HELD_OUT_TOKENS, schedule.tokens // 16 + length), length, "held out", seed
                ),
            )
            write_store(
                staging / "training", generate_documents(writer, tokenizer, schedule.tokens, length, "training", seed)
            )
            return
        held_out, rest = hold_out(tokenised(documents(settings.data), tokenizer), settings.data)
        write_store(staging / "held-out", held_out)
        write_store(staging / "training", _with_progress(rest, schedule.tokens))
    if (available := len(TokenStore(folder / "training"))) < schedule.tokens:
        log.warning(
            "%s has %s tokens to train on, so the budget repeats them %.1f times.",
            *(settings.data, f"{available:,}", schedule.tokens / available),
        )


def _with_progress(stream: Iterator[Tokens], tokens: int) -> Iterator[Tokens]:
    with progress_bar("Tokenising", tokens, "tokens") as bar:
        for document in take(stream, tokens):
            bar.update(min(len(document), tokens - bar.n))
            yield document
