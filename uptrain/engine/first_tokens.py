"""Keep the attention sink working, whatever token comes first.

Many models park their spare attention on the first token, where a few early neurons build a huge activation. If they
stay quiet, the whole text after it is lost. That happens to a few tokens in a hundred, which averages over text never
show, and predictions have no gradient for it. But a first token attends to itself alone, so the whole vocabulary is
cheap to try on the early blocks. Each step tries some more, and enlarges the sinks that fall furthest short.

Only a shortfall counts. Matching the teacher's hidden states means learning which odd tokens it misses too: in a quick
fit of pythia-70m, that left a thousand tokens lost.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from uptrain.data.packed import Packed
from uptrain.data.spans import Batch
from uptrain.engine.losses import last_hidden_states
from uptrain.engine.pair import Pair
from uptrain.engine.states import block_states, scale_between
from uptrain.families import BLOCKS, blocks_of
from uptrain.report.metrics import Metrics
from uptrain.runtime.launch import Launch
from uptrain.runtime.progress import log, progress_bar

# Pythia's and SmolLM2's sinks pass this, and no random model's first token does.
_SINK_SIZE_OVER_USUAL = 10
# Shortfalls, as shares of the teacher's sink. They have not been tuned.
_LOST, _SHAKY = 0.6, 0.2
# The teacher itself has no sink for a token whose activation is under this share of the usual one. A guess.
_LEAST_SINK = 1 / 3
# These keep the guard to about a fifth of a step of 512 tokens.
_TRIED_EACH_STEP, _MOST_PULLED, _TRIED_AT_THE_START = 128, 128, 1024
# A cosine. A converted model has its source's embeddings, and another model's are near 0.
_EMBEDDINGS_ALIKE = 0.8
_AT_ONCE = 1024
# Beside the mean KL of a step. It has not been tuned.
_WEIGHT_OF_A_TOKEN = 0.05
# By then most of the change has been made, and there are steps left to mend what the search finds. Not tuned.
_SEARCH_AT = 0.4


def warn_of_lost_first_tokens(metrics: Metrics) -> None:
    if lost := metrics.get("lost_first_tokens"):
        log.warning("%d first tokens still don't become the attention sink, which harms the text after them.", lost)


class FirstTokens:
    def __init__(self, pair: Pair, sample: Packed, vocabulary: int, steps: int, launch: Launch) -> None:
        self._pair, self._launch, self._search_step = pair, launch, int(_SEARCH_AT * steps)
        depth, self._usual_size = pair.measured(sample.to(launch.device), self._sink).tolist()
        self.depth = int(depth)
        """How many blocks it takes the sink to form. 0 for a model without one."""
        self.shortfalls = torch.zeros(vocabulary)
        """Each token's, when it was last tried."""
        self._worst_ever = torch.zeros(())
        """Infinite once the whole vocabulary has been tried."""
        self.are_mostly_lost = False
        """By the latest step's sample, as after mean pooling. There are then no odd ones to search for or to mend."""

    def state(self) -> dict[str, Tensor]:
        return {"first_tokens/shortfalls": self.shortfalls, "first_tokens/worst": self._worst_ever}

    @property
    def has_met_trouble(self) -> bool:
        return self._worst_ever.item() > _SHAKY

    def search(self) -> None:
        vocabulary = torch.arange(len(self.shortfalls))
        self._worst_ever.fill_(math.inf)
        with progress_bar("Trying each token as the first", len(vocabulary), "tokens") as bar:
            for ids in vocabulary.split(_AT_ONCE * self._launch.processes):
                self._try(ids)
                bar.update(len(ids))

    def lost(self) -> int:
        """The tokens that were last found near to failing are tried again, with the first of the vocabulary."""
        watched = (self.shortfalls > _SHAKY / 2) | (torch.arange(len(self.shortfalls)) < _TRIED_AT_THE_START)
        self._try(self._worst(_TRIED_AT_THE_START + _AT_ONCE, self.shortfalls.clamp(min=0) + watched, 1))
        return int((self.shortfalls > _LOST).sum())

    def loss(self, step: int, model: Callable[..., Tensor]) -> Tensor | None:
        """`model` is the pair, under any wrapper for data parallelism."""
        vocabulary = torch.arange(len(self.shortfalls))
        sample = vocabulary.roll(-_TRIED_AT_THE_START - step * _TRIED_EACH_STEP)[:_TRIED_EACH_STEP]
        self._try(sample)
        self.are_mostly_lost = self._launch.anywhere(bool(self.shortfalls[sample].median() > _LOST))
        # Where thousands of tokens have all been far from failing, the rest aren't worth the minutes.
        is_due = step >= self._search_step and not self.are_mostly_lost
        if is_due and self._launch.anywhere(_SHAKY < self._worst_ever.item() < math.inf):
            self.search()
        if not self._launch.anywhere(bool(self.shortfalls.max() > _SHAKY)):
            return None
        ids = self._worst(_MOST_PULLED, self.shortfalls, _SHAKY)
        # Gradients are averaged over the processes.
        return _WEIGHT_OF_A_TOKEN * self._launch.processes * self._share_of(ids, model).clamp(min=_SHAKY).sum()

    @staticmethod
    def _worst(count: int, scores: Tensor, least: float) -> Tensor:
        """Never none, since the blocks can't run on nothing."""
        return scores.argsort(descending=True, stable=True)[: int((scores >= least).sum().clamp(1, count))]

    def _try(self, ids: Tensor) -> None:
        self._share_of(ids, self._pair.measured)
        self._worst_ever.clamp_(min=self.shortfalls.max())

    def _share_of(self, ids: Tensor, model: Callable[..., Tensor]) -> Tensor:
        """Measure this process's share of the tokens, and note all the processes' figures."""
        share = slice(self._launch.rank, None, self._launch.processes)
        mine = ids[share]
        # Sharded processes must all run the blocks, even one with no token of its own.
        found = model(self._alone(mine if len(mine) else ids[:1]), self._measure)[: len(mine)]
        figures = found.new_zeros(len(ids))
        figures[share] = found.detach()
        self._launch.add_up(figures)
        self.shortfalls[ids] = figures.cpu()
        return found

    def _alone(self, ids: Tensor) -> Packed:
        return Packed(ids, torch.zeros_like(ids), ids, torch.zeros_like(ids, dtype=torch.bool)).to(self._launch.device)

    def _measure(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            wanted = self._states(self._pair.teacher, batch, self.depth)
        found, sinks = self._states(self._pair.student, batch, self.depth), wanted[-1][0].float()
        squares = sinks.square().sum(-1)
        reached = scale_between(found, wanted) * (found[-1][0].float() * sinks).sum(-1) / squares.clamp(min=1e-30)
        return (1 - reached) * (squares > (_LEAST_SINK * self._usual_size) ** 2)

    def _sink(self, batch: Batch) -> Tensor:
        """Its depth and size in the teacher, whose hidden states mean something only to a student made from it."""
        wanted, found = self._states(self._pair.teacher, batch, None), self._states(self._pair.student, batch, 1)
        same_shape = found[0].shape == wanted[0].shape and len(blocks_of(self._pair.student)) == len(wanted) - 1
        if not (same_shape and torch.cosine_similarity(found[0], wanted[0], dim=-1).mean() > _EMBEDDINGS_ALIKE):
            return torch.zeros(2)
        sizes = torch.cat(wanted[1:]).float().norm(dim=-1)
        grown = (sizes[:, 0] >= sizes[:, 0].max() / 2).int().argmax()
        is_sink = sizes[grown, 0] > _SINK_SIZE_OVER_USUAL * sizes[grown].median()
        return torch.stack([(grown + 1) * is_sink, sizes[grown, 0]])

    def _states(self, model: PreTrainedModel, batch: Batch, depth: int | None) -> list[Tensor]:
        blocks = blocks_of(model)
        model.set_submodule(BLOCKS, blocks[:depth])
        try:
            with block_states(model) as states:
                last_hidden_states(model, batch, self._pair.dtype)
        finally:
            model.set_submodule(BLOCKS, blocks)
        return states
