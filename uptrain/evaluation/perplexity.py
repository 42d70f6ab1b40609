"""Perplexity and KL divergence over consecutive windows of one text, and perplexity by position in long ones."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise

import numpy as np
import torch
from torch.nn import functional

from uptrain.checkpoint.loading import load_model
from uptrain.data.generated import generate_documents
from uptrain.data.sources import documents
from uptrain.data.spans import SpanCorruption
from uptrain.data.tokens import hold_out, opening_ids, rendered, tokenised
from uptrain.errors import UserError
from uptrain.evaluation.divergence import Passage, Reference, logits_of
from uptrain.evaluation.sets import wikitext
from uptrain.evaluation.subject import Subject, require_same_tokens
from uptrain.evaluation.unseen import Unseen, reading_when_learned
from uptrain.report.results import Score, Window, perplexity_of
from uptrain.runtime.hardware import inference_dtype
from uptrain.runtime.progress import progress_bar
from uptrain.settings import SELF, EvalSettings
from uptrain.settings.evaluation import LONG_PERPLEXITY

WINDOW = 512
_STRETCHES = 8
MOST_TOKENS_SCORED = _STRETCHES * WINDOW
"""In one long text. Logits for all of 128k tokens would take 78 GB at a vocabulary of 152k."""
# More than any tokenizer puts in one token on average, so that this much text fills the windows.
_CHARACTERS_PER_TOKEN = 16


class TextScorer:
    """Perplexity and KL come from one pass over each window."""

    def __init__(
        self, settings: EvalSettings, tasks: list[str], subjects: list[Subject], unseen: Unseen, longest: int
    ) -> None:
        self.tasks, self.first = tasks, subjects[0]
        require_same_tokens(subjects, "perplexity or kl")
        config = self.first.checkpoint.config
        corruption = SpanCorruption(self.first.tokenizer, config) if config.is_encoder_decoder else None
        length = min(WINDOW, *(subject.max_length for subject in subjects))
        tokens = max(settings.windows * length, longest if LONG_PERPLEXITY in tasks else 0)
        texts, self.text_name = _texts(settings, subjects, length, tokens)
        if settings.text != SELF:
            texts[0], self.text_name = unseen.part_of(texts[0], self.text_name)
        self.text_name += ", under span corruption" if corruption else ""
        rows = self.first.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        opening = opening_ids(self.first.tokenizer)
        first_rows = rows[: settings.windows]  # Any more were written for the long texts.
        windows = (Passage.of(window, corruption) for ids in first_rows for window in _windows(ids, length, opening))
        self.windows = list(islice(windows, settings.windows if len(texts) == 1 else None))
        if not self.windows:
            raise UserError("The text for perplexity has fewer than two tokens. Give a longer --text.")
        long = list(islice(_windows([token for ids in rows for token in ids], longest, opening), tokens // longest))
        self.long_texts = [ids for ids in long if len(ids) == len(long[0])]
        self.reference = Reference(self.first) if "kl" in self.tasks and len(subjects) > 1 else None

    def scores(self, subject: Subject) -> dict[str, Score]:
        """The first model has to be scored first."""
        scores = self._in_windows(subject) if {"perplexity", "kl"} & set(self.tasks) else {}
        return scores | ({LONG_PERPLEXITY: self._by_position(subject)} if LONG_PERPLEXITY in self.tasks else {})

    def _by_position(self, subject: Subject) -> Score:
        windows = []
        with progress_bar("Long perplexity", len(self.long_texts), "texts") as bar:
            for ids in self.long_texts:
                stretches = _stretches(len(ids))
                losses = subject.remembered(partial(_losses_in, stretches, ids, subject), "stretches", ids)
                for stretch, loss in zip(stretches, losses, strict=True):
                    windows.append(Window(tokens=len(stretch), mean=loss, position=stretch.stop))
                bar.update()
        return _as_score(windows)

    def _in_windows(self, subject: Subject) -> dict[str, Score]:
        against = self.first.answers.folder.name if self.reference and subject is not self.first else None
        losses, divergences = [], []
        with progress_bar("Perplexity", len(self.windows), "windows") as bar:
            for passage in self.windows:
                measure = partial(self._measure, subject, passage)
                loss, divergence = subject.remembered(measure, "window", passage.ids, against)
                if self.reference and not self.reference.has(passage):  # An earlier run scored it without kl.
                    self.reference.record(passage)
                window = partial(Window, tokens=len(passage.labels), position=len(passage.ids))
                losses.append(window(mean=loss))
                divergences.append(window(mean=divergence))
                bar.update()
        if self.reference:
            self.reference.unload()
        perplexity = _as_score(losses)
        kl = perplexity.model_copy(
            update={"metric": "kl", "value": Window.average(divergences), "windows": divergences}
        )
        return {"perplexity": perplexity, "kl": kl}

    def _measure(self, subject: Subject, passage: Passage) -> tuple[float, float]:
        reference, is_first = self.reference, subject is self.first
        logits = reference.record(passage) if reference and is_first else logits_of(subject.model, passage.inputs)
        logits = logits[: len(passage.labels)]
        loss = functional.cross_entropy(logits, passage.labels.to(logits.device)).item()
        if not math.isfinite(loss):
            raise subject.non_finite_error()
        if is_first or not reference:
            return loss, 0.0
        wanted = reference.logits(passage)[: len(logits)]
        shared = min(logits.shape[-1], wanted.shape[-1])  # Models pad the same vocabulary to different sizes.
        predicted, wanted = (each[:, :shared].log_softmax(-1) for each in (logits, wanted))
        return loss, functional.kl_div(predicted, wanted, reduction="batchmean", log_target=True).item()


def _as_score(losses: list[Window]) -> Score:
    value, count = perplexity_of(losses), sum(window.tokens for window in losses)
    return Score(metric="perplexity", value=value, count=count, higher_is_better=False, windows=losses)


def _stretches(length: int) -> list[range]:
    """The places of the tokens to predict: the end of each eighth of a text."""
    ends = sorted({max(1, length * part // _STRETCHES) for part in range(_STRETCHES + 1)})
    return [range(max(start, stop - WINDOW), stop) for start, stop in pairwise(ends)]


def _losses_in(stretches: list[range], ids: list[int], subject: Subject) -> list[float]:
    """In one pass, since scaled RoPE can depend on the whole length. Only those places reach the output head."""
    places = [place for stretch in stretches for place in stretch]
    before = [place - 1 for place in places]
    with subject.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][:, before]):
        logits = logits_of(subject.model, {"input_ids": torch.tensor([ids])})
    losses = functional.cross_entropy(logits, torch.tensor(ids)[places].to(logits.device), reduction="none")
    return [each.mean().item() for each in losses.split([len(stretch) for stretch in stretches])]


def _windows(ids: list[int], length: int, opening: list[int]) -> Iterator[list[int]]:
    """A model that always saw BOS first predicts far worse without it, so each window has it, once."""
    start = 0
    while start < len(ids):
        missing = [] if ids[start : start + 1] == opening else opening
        stop = start + length - len(missing)
        if len(window := missing + ids[start:stop]) > 1:
            yield window
        start = stop


def _texts(settings: EvalSettings, subjects: list[Subject], length: int, tokens: int) -> tuple[list[str], str]:
    """Texts that no model here was fitted or trained on, and a description of them. No window spans two."""
    first, tokenizer = subjects[0], subjects[0].tokenizer
    characters = tokens * _CHARACTERS_PER_TOKEN
    if settings.text is None:
        return [wikitext(settings.data_dir)[:characters]], "the WikiText-2 test set"
    if settings.text == SELF:
        size = (tokens, length, settings.seed)
        return first.remembered(
            partial(_written_by, first, *size), "text", size
        ), "fresh text written by the first model"
    if reading := reading_when_learned(settings.text, subjects):
        stream = documents(settings.text, reading=reading)
        held_out = hold_out(tokenised(stream, tokenizer), settings.text).held_out
        return [tokenizer.decode(np.concatenate(held_out))], f"the held-out part of {settings.text}"
    text = ""
    for document in documents(settings.text):
        piece = rendered(document, tokenizer)
        text += piece if piece.endswith("\n") else f"{piece}\n\n"
        if len(text) >= characters:
            break
    return [text[:characters]], settings.text


def _written_by(subject: Subject, tokens: int, length: int, seed: int) -> list[str]:
    checkpoint, device = subject.checkpoint, subject.launch.device
    writer = load_model(checkpoint, inference_dtype(checkpoint.dtype, device), device, gpus=subject.gpus)
    written = generate_documents(writer, subject.tokenizer, tokens, length, "evaluation", seed)
    return [subject.tokenizer.decode(ids) for ids in written]
