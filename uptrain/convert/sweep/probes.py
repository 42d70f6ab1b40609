"""A short test of a model against its source: prose, lookups across a long distance, and lettered choices."""

from contextlib import AbstractContextManager
from functools import partial
from random import Random

import numpy as np
import torch
from torch import Tensor, nn

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.loading import load_tokenizer
from uptrain.checkpoint.reader import Checkpoint
from uptrain.checkpoint.rounding import rounded_cache
from uptrain.checkpoint.servers import has_two_rope_regimes
from uptrain.convert.fit.text import FitText
from uptrain.convert.sweep.results import Scores
from uptrain.data.drills import Drills
from uptrain.data.packed import Packed, with_long_jumps
from uptrain.data.tokens import opening_ids
from uptrain.engine.attention import best_attention
from uptrain.engine.losses import Predictions
from uptrain.runtime.hardware import inference_dtype
from uptrain.settings.rounding import Rounding

# About 45 questions of each kind, in windows of 512 tokens.
_LOOKUP_WINDOWS, _CHOICE_WINDOWS = 4, 3
_PROSE, _LOOKUPS, _CHOICES = range(3)


class Probes:
    """They are made from the held-out text."""

    def __init__(
        self, source: Checkpoint, text: FitText, is_long: bool, context: int, seed: int, device: torch.device
    ) -> None:
        """`is_long` is for windows. It puts jumps into the prose too, and adds lookups in a truly long text."""
        self._device, tokenizer, random = device, load_tokenizer(source), Random(f"probes {seed}")
        prose = [window for window in text.held_out if isinstance(window, Packed)]

        def drills(count: int) -> list[Drills]:
            return [Drills(prose[n % len(prose)].token_ids.numpy(), tokenizer, random) for n in range(count)]

        lookups = [each.lookups().with_jump(context, random, at_least=0.5) for each in drills(_LOOKUP_WINDOWS)]
        if is_long:
            filler = np.resize(Packed.joined(prose).token_ids.numpy(), text.plan.long)
            lookups.append(Drills(filler, tokenizer, random).lookups())
        judged = with_long_jumps(prose, context, seed) if is_long else prose
        kinds = (
            judged,
            lookups,
            [each.choices() for each in drills(_CHOICE_WINDOWS)],
        )
        opening = opening_ids(tokenizer)
        windows = [window.opened_by(opening).to(device) for kind in kinds for window in kind]
        self._batch = Packed.joined(windows)
        # A call's furthest position picks the frequencies for all that is in it.
        self._calls = (
            windows if has_two_rope_regimes(getattr(source.config, "rope_parameters", None)) else [self._batch]
        )
        sizes = torch.tensor([sum(len(window.labels) for window in kind) for kind in kinds], device=device)
        kind_of = torch.repeat_interleave(sizes)
        self._rows = (self._batch.answers | (kind_of == _PROSE)).nonzero()[:, 0]
        self._kinds = kind_of[self._rows]
        self._source = self._predictions(source, None)
        self.of_source = self._scores(self._source)

    def scores(self, checkpoint: Checkpoint, rounding: Rounding | None) -> Scores:
        return self._scores(self._predictions(checkpoint, rounding))

    @torch.no_grad()
    def _predictions(self, checkpoint: Checkpoint, rounding: Rounding | None) -> Predictions:
        model, dtype = BlockwiseModel(checkpoint, self._device), inference_dtype(checkpoint.dtype, self._device)
        model.config._attn_implementation = best_attention(self._device, dtype, model.config)
        with model.streamed(dtype, partial(_rounded, rounding, checkpoint)) as whole:
            first = Predictions.of(whole, self._calls[0], dtype)
            # Each call may copy the output head, so only one is kept.
            hidden = [first.hidden, *(Predictions.of(whole, batch, dtype).hidden for batch in self._calls[1:])]
        return Predictions(torch.cat(hidden)[self._rows], first.weight, first.bias)

    def _scores(self, found: Predictions) -> Scores:
        divergences, guesses = [], []
        for rows in found.chunks():
            predicted, wanted = found.log_probabilities(rows), self._source.log_probabilities(rows)
            divergences.append((wanted.exp() * (wanted - predicted)).sum(-1))
            guesses.append(predicted.argmax(-1))
        divergence, is_right = torch.cat(divergences), torch.cat(guesses) == self._batch.labels[self._rows]
        return Scores(
            kl=divergence[self._kinds == _PROSE].mean().item(),
            answer_kl=divergence[self._kinds != _PROSE].mean().nan_to_num().item(),
            recall=self._whole_answers(is_right, _LOOKUPS),
            choices=self._whole_answers(is_right, _CHOICES),
        )

    def _whole_answers(self, is_right: Tensor, kind: int) -> tuple[int, int]:
        rows, is_right = self._rows[self._kinds == kind], is_right[self._kinds == kind]
        answers = (rows.diff(prepend=rows[:1]) > 1).cumsum(0)
        asked = len(answers.unique())
        return asked - len(answers[~is_right].unique()), asked


def _rounded(rounding: Rounding | None, checkpoint: Checkpoint, block: nn.Module) -> AbstractContextManager[None]:
    return rounded_cache(block, rounding, checkpoint.config)
