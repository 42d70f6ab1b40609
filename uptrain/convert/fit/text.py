"""The text that a fit is calibrated on, takes its steps on, and is judged on."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from random import Random

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.loading import load_tokenizer
from uptrain.convert.fit.effort import Plan
from uptrain.convert.fit.workspace import Workspace
from uptrain.data.curriculum import PROSE, Curriculum
from uptrain.data.drills import Drills
from uptrain.data.exercises import write_exercises
from uptrain.data.generated import generate_documents
from uptrain.data.packed import Packed
from uptrain.data.records import Chat, Document
from uptrain.data.sources import documents
from uptrain.data.spans import Batch, SpanCorruption
from uptrain.data.tokens import Tokens, hold_out, opening_ids, take, tokenised
from uptrain.engine.schedule import Schedule
from uptrain.runtime.progress import log, warn_once
from uptrain.settings import SELF

# About half, in a ratio that gives 18 windows each drill once. It has not been tuned.
_SHARE_OF_DRILLS = 5 / 9
# They add a tenth to a window. That has not been tuned either.
_OPENING_LENGTH, _WINDOW_TOKENS_PER_OPENING = 3, 32
# Several times the text that is needed is read, so that the windows come from many documents.
_TOKENS_READ_PER_TOKEN_USED = 8
# Enough keys to be hard to tell apart, in few enough windows to be read quickly. These have not been tuned.
_KEYS_IN_A_TRIAL, _WINDOWS_IN_A_TRIAL = 16, 3


@dataclass(frozen=True)
class FitText:
    plan: Plan
    held_out: list[Batch]
    windows: list[Packed]
    """Those for the closed form, and then those for the steps."""
    read: Tokens
    """What was read of the user's text, but for the held-out part."""
    corruption: SpanCorruption | None = None
    long: tuple[Packed, ...] = ()
    for_trials: tuple[Packed, ...] = ()
    """Lookups across most of the context, with a window's worth of prose before their questions."""

    @property
    def schedule(self) -> Schedule:
        return Schedule(len(self.windows[0].token_ids), self.plan.windows_per_step, self.plan.steps)

    @property
    def calibration(self) -> list[Packed]:
        return [*self.windows[: self.plan.calibration], *self.long]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(Packed.joined([*self.windows, *self.long]).token_ids.numpy().tobytes()).hexdigest()

    def batch(self, sequences: Iterable[int]) -> Batch:
        batch = Packed.joined([self.windows[self.plan.calibration + number] for number in sequences])
        return self.corruption.of_packed(batch) if self.corruption else batch

    def prepare(self, step: int) -> None:
        """It is all in memory."""

    def discard_before(self, step: int) -> None:
        """None of it takes much room."""


def decoder_text(model: BlockwiseModel, data: str, plan: Plan, context: int, seed: int, written: Workspace) -> FitText:
    """Prose and drills. The source writes its part into `written`, unless that is there already."""
    tokenizer, window = load_tokenizer(model.checkpoint), min(plan.window, context)
    curriculum = Curriculum(tokenizer, _SHARE_OF_DRILLS, context, seed)
    # The other drills replace their prose, or use only scraps of it, so theirs needn't be new.
    is_read = np.array([curriculum.kind(number) in (PROSE, "copying") for number in range(plan.windows)])
    held_out_tokens, tokens = plan.held_out * window, max(1, int(is_read.sum())) * window
    if data != SELF:
        held_out, text = _read(data, tokenizer, tokens)
    if not written.has("written"):
        with model.whole() as whole:
            kinds = curriculum.exercises(plan.windows)
            made = {"exercises": write_exercises(whole, tokenizer, kinds, window, seed, written.folder)}
            if data == SELF:
                prose = generate_documents(whole, tokenizer, held_out_tokens + tokens, window, "calibration", seed)
                made["prose"] = np.concatenate(list(prose))
        written.save("written", {name: torch.from_numpy(ids) for name, ids in made.items()})
    saved = {name: read().numpy() for name, read in written.tensors("written").items()}
    if data == SELF:
        held_out, text = np.split(saved["prose"], [held_out_tokens])

    random, opening = np.random.default_rng(seed), opening_ids(tokenizer)
    passages = _windows_of(text, plan.windows, window, random)
    passages = [passages[place] for place in np.argsort(np.argsort(~is_read, kind="stable"))]
    openings = partial(_openings, text, max(1, window // _WINDOW_TOKENS_PER_OPENING), tokenizer, random)
    # Servers add a BOS token where the tokenizer has one, but raw completions often come without.
    windows = [
        Packed.joined([curriculum.sequence(n, prose, saved["exercises"]).opened_by(opening * (n % 2)), *openings()])
        for n, prose in enumerate(passages)
    ]
    unseen: list[Batch] = [each.opened_by(opening) for each in _windows_of(held_out, plan.held_out, window, random)]
    passage = text.take(np.arange(min(plan.long, context)), mode="wrap")
    long = (Drills(passage, tokenizer, Random(seed)).lookups().opened_by(opening),) if len(passage) > window else ()
    chooser = Random(f"trials {seed}")
    for_trials = tuple(
        Drills(prose.token_ids.numpy(), tokenizer, chooser)
        .lookups(_KEYS_IN_A_TRIAL)
        .opened_by(opening)
        .with_jump(context, chooser, at_least=0.6)
        for prose in _windows_of(text, plan.held_out, min(context, _WINDOWS_IN_A_TRIAL * window), random)
    )
    return FitText(plan, unseen, windows, text[: 0 if data == SELF else None], long=long, for_trials=for_trials)


def corrupted_text(
    data: str, tokenizer: PreTrainedTokenizerBase, corruption: SpanCorruption, plan: Plan, window: int, seed: int
) -> FitText:
    """For an encoder-decoder. Equal windows give equal rows, so nothing here is padded."""
    random = np.random.default_rng(seed)
    held_out, text = _read(data, tokenizer, plan.windows * window)
    unseen = corruption.of_packed(Packed.joined(_windows_of(held_out, plan.held_out, window, random)))
    return FitText(plan, [unseen], _windows_of(text, plan.windows, window, random), text, corruption)


def _read(data: str, tokenizer: PreTrainedTokenizerBase, tokens: int) -> tuple[Tokens, Tokens]:
    """The held-out text, and the rest."""
    split = hold_out(tokenised(map(_with_a_word_on_chats, documents(data)), tokenizer), data)
    text = np.concatenate(list(take(split.rest, _TOKENS_READ_PER_TOKEN_USED * tokens)))
    if len(text) < tokens:
        log.warning(
            "The calibration text has %d tokens, so it is repeated to fill %d. More is better.", len(text), tokens
        )
    return np.concatenate(split.held_out), text


def _with_a_word_on_chats(document: Document) -> Document:
    if isinstance(document, Chat):
        warn_once("A fit reads your chats in windows that may start and end inside a turn.")
    return document


def _windows_of(text: Tokens, count: int, window: int, random: np.random.Generator) -> list[Packed]:
    """Text that is too short is used again from other starting points, once all of it has been used."""
    whole = max(1, len(text) // window)
    starts = np.concatenate([random.permutation(whole), np.arange(whole, count)])[:count] * window
    rows = text.take((starts + starts // len(text))[:, None] + np.arange(window), mode="wrap")
    return [Packed.document(row) for row in torch.from_numpy(rows)]


def _openings(
    text: Tokens, count: int, tokenizer: PreTrainedTokenizerBase, random: np.random.Generator
) -> list[Packed]:
    """Very short texts, of which every other starts with any token at all.

    They show many more first tokens than the windows do, and that a second token must not become a sink too.
    """
    openings = text.take(random.integers(len(text), size=count)[:, None] + np.arange(_OPENING_LENGTH), mode="wrap")
    openings[1::2, 0] = random.integers(len(tokenizer), size=len(openings[1::2]))
    if special := tokenizer.all_special_ids:
        openings[2::8, 0] = random.choice(special, size=len(openings[2::8]))
    for bos in opening_ids(tokenizer):
        openings[4::8, 0] = bos
    return [Packed.document(row) for row in torch.from_numpy(openings)]
