"""Gather the calibration text, and arrange it in batches."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.loading import load_tokenizer
from uptrain.convert.fit.effort import Plan
from uptrain.convert.fit.workspace import Workspace
from uptrain.data.generated import generate_documents
from uptrain.data.sources import documents
from uptrain.data.tokens import Tokens, hold_out, opening_ids, take, tokenised
from uptrain.hardware import inference_dtype
from uptrain.progress import log
from uptrain.settings import SELF

_OPENING_LENGTH = 3
_WINDOW_TOKENS_PER_OPENING = 32
_LONE_TOKENS_PER_OPENING = 3
_WINDOW_TOKENS_PER_REPEATED_TOKEN = 10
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
    def of(cls, plan: Plan, model: BlockwiseModel) -> "BatchLayout":
        # The blocks' mask has no sliding window, so it is exact only while that covers the whole sequence.
        reach = getattr(model.config, "sliding_window", None) or plan.window
        window = min(plan.window, model.config.max_position_embeddings, reach)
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


def calibration_batches(
    model: BlockwiseModel, data: str, plan: Plan, layout: BatchLayout, seed: int, workspace: Workspace
) -> Tensor:
    """Token ids, [batches, tokens], with the held-out batches first."""
    tokenizer = load_tokenizer(model.checkpoint)
    held_out_tokens, tokens = plan.held_out * layout.window, plan.batches * layout.window
    if data == SELF:
        if not workspace.has("text"):
            with model.whole(inference_dtype(model.checkpoint.dtype, model.device)) as whole:
                total = held_out_tokens + tokens
                written = list(generate_documents(whole, tokenizer, total, layout.window, "calibration", seed))
            workspace.save("text", {"ids": torch.from_numpy(np.concatenate(written))})
        held_out, text = np.split(workspace.tensors("text")["ids"]().numpy(), [held_out_tokens])
    else:
        held_out, text = calibration_text(data, tokenizer, tokens)
    random = np.random.default_rng(seed)
    held_out_batches = _arranged(held_out, plan.held_out, layout, tokenizer, random, repeats=False)
    return torch.cat([held_out_batches, _arranged(text, plan.batches, layout, tokenizer, random, plan.protect_copying)])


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
    text: Tokens,
    count: int,
    layout: BatchLayout,
    tokenizer: PreTrainedTokenizerBase,
    random: np.random.Generator,
    repeats: bool,
) -> Tensor:
    windows = windows_of(text, count, layout.window, random)
    if repeats:
        for window in windows:
            _insert_repeat(window, text, len(tokenizer), random)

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
    return torch.from_numpy(np.hstack([windows, openings.reshape(count, -1), lone])).long()


def _insert_repeat(window: Tokens, text: Tokens, vocabulary: int, random: np.random.Generator) -> None:
    """Put one unpredictable span in both halves. Only the heads that copy from the context can predict the second."""
    half, span = len(window) // 2, len(window) // _WINDOW_TOKENS_PER_REPEATED_TOKEN
    tokens = np.where(random.random(span) < 0.5, random.choice(text, span), random.integers(vocabulary, size=span))
    for offset in (0, half):
        start = offset + random.integers(half - span + 1)
        window[start : start + span] = tokens
