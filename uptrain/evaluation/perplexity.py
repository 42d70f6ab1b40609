"""Perplexity over consecutive windows of one text."""

import math

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from uptrain.checkpoint.loading import load_model, load_tokenizer
from uptrain.checkpoint.manifest import read_manifest
from uptrain.checkpoint.reader import Checkpoint
from uptrain.data.generated import generate_documents
from uptrain.data.sources import data_identity, documents
from uptrain.data.tokens import hold_out, rendered, tokenised
from uptrain.errors import UserError
from uptrain.evaluation.sets import wikitext
from uptrain.hardware import best_device, inference_dtype
from uptrain.progress import progress_bar
from uptrain.report.results import Score
from uptrain.settings import SELF, EvalSettings

WINDOW = 512
# More than any tokenizer puts in one token on average, so that this much text fills the windows.
_CHARACTERS_PER_TOKEN = 16


def window_for(checkpoints: list[Checkpoint]) -> int:
    return min(WINDOW, *(getattr(each.config, "max_position_embeddings", WINDOW) for each in checkpoints))


def perplexity_texts(settings: EvalSettings, checkpoints: list[Checkpoint]) -> tuple[list[str], str]:
    """Texts that no model here was fitted or trained on, and a description of them. No window spans two."""
    first, window = checkpoints[0], window_for(checkpoints)
    tokenizer = load_tokenizer(first)
    characters = settings.windows * window * _CHARACTERS_PER_TOKEN
    if settings.text is None:
        return [wikitext(settings.data_dir)[:characters]], "the WikiText-2 test set"
    if settings.text == SELF:
        device = best_device()
        writer = load_model(first, inference_dtype(first.dtype, device), device)
        written = generate_documents(writer, tokenizer, settings.windows * window, window, "evaluation", settings.seed)
        return [tokenizer.decode(ids) for ids in written], "fresh text written by the first model"
    manifests = [read_manifest(checkpoint.location.folder) for checkpoint in checkpoints]
    seen = {source for each in manifests if each for stage in each.stages for source in stage.data_sources}
    if data_identity(settings.text) in seen:
        held_out = hold_out(tokenised(documents(settings.text), tokenizer), settings.text).held_out
        return [tokenizer.decode(np.concatenate(held_out))], f"the held-out part of {settings.text}"
    text = ""
    for document in documents(settings.text):
        piece = rendered(document, tokenizer)
        text += piece if piece.endswith("\n") else f"{piece}\n\n"
        if len(text) >= characters:
            break
    return [text[:characters]], settings.text


@torch.no_grad()
def perplexity(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: list[str], window: int, windows: int
) -> Score:
    rows = [
        row
        for ids in tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        for row in torch.tensor(ids, dtype=torch.long).split(window)
        if len(row) > 1
    ][: windows if len(texts) == 1 else None]
    if not rows:
        raise UserError("The text for perplexity has fewer than two tokens. Give a longer --text.")
    loss, predicted = 0.0, 0
    with progress_bar("Perplexity", len(rows), "windows") as bar:
        for row in rows:
            ids = row[None].to(model.device)
            loss += model(ids, labels=ids, use_cache=False).loss.item() * (len(row) - 1)
            predicted += len(row) - 1
            bar.update()
    if not math.isfinite(loss):
        raise UserError(f"{model.name_or_path} gives non-finite predictions. Its weights are damaged.")
    return Score(metric="perplexity", value=math.exp(min(loss / predicted, 700)), count=predicted)
