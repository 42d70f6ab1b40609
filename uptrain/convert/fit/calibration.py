"""Gather the calibration text, and arrange it in batches."""

from dataclasses import dataclass
from random import Random

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.loading import load_tokenizer
from uptrain.convert.fit.effort import Plan
from uptrain.convert.fit.workspace import Workspace
from uptrain.data.drills import Drills, Window
from uptrain.data.exercises import write_exercises
from uptrain.data.generated import generate_documents
from uptrain.data.sources import documents
from uptrain.data.tokens import Tokens, hold_out, opening_ids, take, tokenised
from uptrain.runtime.hardware import inference_dtype
from uptrain.runtime.progress import log
from uptrain.settings import SELF

_OPENING_LENGTH = 3
_WINDOW_TOKENS_PER_OPENING = 32
_LONE_TOKENS_PER_OPENING = 3
# Each window's kind, and whether its positions jump. They repeat, so that every pass gets some of each.
_MIX = (
    *(("prose", False), ("copying", True), ("arithmetic", False), ("lookups", True), ("prose", True)),
    *(("code", False), ("prose", False), ("choices", False), ("prose", True)),
)
# Several times the text that is needed is read, so that the windows come from many documents.
_TOKENS_READ_PER_TOKEN_USED = 8


@dataclass(frozen=True)
class BatchLayout:
    """A batch is one flat row of tokens: a long window, then very short openings, then lone first tokens.

    A model parks spare attention on the first token, and later layers rely on the huge activation that it
    builds there. Any token can come first, and the openings show many more of them than the windows do.
    """

    window: int
    openings: int
    lone: int

    @classmethod
    def of(cls, plan: Plan, context: int) -> "BatchLayout":
        window = min(plan.window, context)
        openings = max(1, window // _WINDOW_TOKENS_PER_OPENING) * plan.openings
        return cls(window, openings, openings * _LONE_TOKENS_PER_OPENING if plan.refit else 0)

    @property
    def positions(self) -> Tensor:
        openings = torch.arange(_OPENING_LENGTH).repeat(self.openings)
        return torch.cat([torch.arange(self.window), openings, torch.zeros(self.lone, dtype=torch.long)])

    @property
    def length(self) -> int:
        """Without the lone tokens. They are for the refit, and so many would swamp any measure of gradients."""
        return self.window + self.openings * _OPENING_LENGTH

    @property
    def first_tokens(self) -> list[int]:
        lone = range(self.length, self.length + self.lone)
        return [0, *range(self.window, self.length, _OPENING_LENGTH), *lone] if self.openings else []


@dataclass(frozen=True)
class Batches:
    """Each is [batches, tokens]."""

    token_ids: Tensor
    positions: Tensor
    answers: Tensor
    """Which tokens predict a drill's answer."""

    def __len__(self) -> int:
        return len(self.token_ids)

    def __getitem__(self, part: slice | tuple[slice, slice]) -> "Batches":
        return Batches(self.token_ids[part], self.positions[part], self.answers[part])

    def cut(self, tokens: int) -> "Batches":
        return self[:, :tokens]


def calibration_batches(
    model: BlockwiseModel, data: str, plan: Plan, layout: BatchLayout, context: int, seed: int, workspace: Workspace
) -> Batches:
    """The held-out batches come first, and are plain text."""
    tokenizer, window = load_tokenizer(model.checkpoint), layout.window
    mix = [_MIX[number % len(_MIX) * plan.drills] for number in range(plan.batches)]
    kinds = [kind for kind, _ in mix]
    held_out_tokens, tokens = plan.held_out * window, window * (kinds.count("prose") + kinds.count("copying"))
    if data != SELF:
        held_out, text = calibration_text(data, tokenizer, tokens)
    if not workspace.has("written"):
        with model.whole(inference_dtype(model.checkpoint.dtype, model.device)) as whole:
            spill = workspace.scratch if model.device.type == "cpu" else None
            written = {"exercises": write_exercises(whole, tokenizer, kinds, window, seed, spill)}
            if data == SELF:
                prose = generate_documents(whole, tokenizer, held_out_tokens + tokens, window, "calibration", seed)
                written["prose"] = np.concatenate(list(prose))
        workspace.save("written", {name: torch.from_numpy(ids) for name, ids in written.items()})
    saved = {name: read().numpy() for name, read in workspace.tensors("written").items()}
    if data == SELF:
        held_out, text = np.split(saved["prose"], [held_out_tokens])

    random, chooser = np.random.default_rng(seed), Random(seed)
    drills, exercises = Drills(text, tokenizer, window, chooser), iter(saved["exercises"])
    passages = iter(windows_of(text, tokens // window, window, random))
    makers = {
        "prose": lambda: Window.plain(next(passages)),
        "copying": lambda: drills.copying(next(passages)),
        "lookups": drills.lookups,
        "choices": drills.choices,
        "arithmetic": lambda: drills.with_digits_as_answers(next(exercises)),
        "code": lambda: Window.plain(next(exercises)),
    }
    windows = [Window.plain(ids) for ids in windows_of(held_out, plan.held_out, window, random)]
    windows += [makers[kind]().with_jump(context if jumps else window, chooser) for kind, jumps in mix]
    return _arranged(windows, text, layout, tokenizer, random)


def calibration_text(data: str, tokenizer: PreTrainedTokenizerBase, tokens: int) -> tuple[Tokens, Tokens]:
    """The held-out text, and the rest."""
    split = hold_out(tokenised(documents(data), tokenizer), data)
    text = np.concatenate(list(take(split.rest, _TOKENS_READ_PER_TOKEN_USED * tokens)))
    if len(text) < tokens:
        log.warning(
            "The calibration text has %d tokens, so it is repeated to fill %d. More is better.", len(text), tokens
        )
    return np.concatenate(split.held_out), text


def windows_of(text: Tokens, count: int, window: int, random: np.random.Generator) -> Tokens:
    """Text that is too short is used again from other starting points."""
    starts = random.permutation(max(count, len(text) // window))[:count] * window
    return text.take((starts + starts // len(text))[:, None] + np.arange(window), mode="wrap")


def opening_batches(windows: Tensor, count: int, vocabulary: int, seed: int) -> tuple[BatchLayout, Tensor]:
    """Batches as long as the windows, of which half is given over to openings."""
    half = windows.shape[1] // 2
    layout = BatchLayout(half, half // _OPENING_LENGTH, lone=0)
    openings = _openings(windows.flatten().numpy(), count * layout.openings, vocabulary, np.random.default_rng(seed))
    halves = torch.cat([windows[:, :half], windows[:, -half:]])
    return layout, torch.hstack([halves[torch.arange(count) % len(halves)], torch.tensor(openings).view(count, -1)])


def _openings(text: Tokens, count: int, vocabulary: int, random: np.random.Generator) -> Tokens:
    """Snippets of the text, of which every other starts with any token at all."""
    starts = random.integers(len(text), size=count)
    openings = text.take(starts[:, None] + np.arange(_OPENING_LENGTH), mode="wrap")
    openings[1::2, 0] = random.integers(vocabulary, size=len(openings[1::2]))
    return openings


def _arranged(
    drilled: list[Window],
    text: Tokens,
    layout: BatchLayout,
    tokenizer: PreTrainedTokenizerBase,
    random: np.random.Generator,
) -> Batches:
    count, windows = len(drilled), np.stack([window.ids for window in drilled])
    openings = _openings(text, count * layout.openings, len(tokenizer), random)
    if special := tokenizer.all_special_ids:
        openings[::8, 0] = random.choice(special, size=len(openings[::8]))
    # Servers add a BOS token where the tokenizer has one, but raw completions often come without.
    for bos in opening_ids(tokenizer):
        windows[::2, 0] = openings[::4, 0] = bos
    # Common words and punctuation each reach the sink in a way of their own, so none is left to chance.
    ids, counts = np.unique(text, return_counts=True)
    lone = random.spawn(1)[0].integers(len(tokenizer), size=(count, layout.lone))
    lone[:, ::2] = np.resize(ids[np.argsort(-counts, kind="stable")], lone[:, ::2].shape)
    token_ids = torch.from_numpy(np.hstack([windows, openings.reshape(count, -1), lone])).long()
    positions, answers = layout.positions.repeat(count, 1), torch.zeros_like(token_ids, dtype=torch.bool)
    positions[:, : layout.window] = torch.from_numpy(np.stack([window.positions for window in drilled]))
    answers[:, : layout.window - 1] = torch.from_numpy(np.stack([window.answers[1:] for window in drilled]))
    return Batches(token_ids, positions, answers)
