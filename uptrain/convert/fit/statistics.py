"""Sum up, batch by batch, what matters in one layer's keys and values.

An error in the score that a query gives a key moves the head's output towards that key's value, by the key's share of
the attention. The squares of the loss's gradients at the scores are summed by key, by query and by distance. Softer
weights, such as the share in place of its square, cost SmolLM2-1.7B's first two layers the precision that they need.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from uptrain.checkpoint.config import Geometry
from uptrain.engine.losses import ANSWER_WEIGHT
from uptrain.targets.solving.attention import FIRST_TOKEN_WEIGHT, Statistics
from uptrain.targets.solving.rotation import distance_edges

# The share of each head's distances that is spread as 1/distance, since few windows reach far. On
# SmolLM2-135M, 0.3 raises KL by a tenth.
_PRIOR_SHARE = 0.05
# Of a longer text only a sample of the queries is scored, so that time and memory grow in line with its length.
# Every effort's windows are under the limit, and the sample's size has not been tuned.
_MOST_TOKENS_IN_FULL, _SAMPLED_QUERIES = 2560, 768
# Earlier tokens have little but the first to attend to, so they would overstate the sink. It is a guess.
_WELL_INTO_A_TEXT = 32


class Attended(NamedTuple):
    """One batch in one attention. Heads are [heads, tokens, width]."""

    inputs: Tensor
    """[tokens, hidden]"""
    unrotated_query: Tensor
    query: Tensor
    """Times the scores' scale."""
    key: Tensor
    value: Tensor
    gradient: Tensor
    """At the heads' outputs."""
    positions: Tensor
    answers: Tensor
    """Which tokens predict a drill's answer."""


class StatisticsSum:
    def __init__(self, geometry: Geometry, hidden: int, context: int, device: torch.device) -> None:
        self._edges = distance_edges(context).to(device)
        zeros, size = partial(torch.zeros, device=device), geometry.head_dim
        self._sink_shares = zeros(2, geometry.heads)
        self._key_inputs, self._value_inputs, self._first_inputs = zeros(3, hidden + 1, hidden + 1)
        self._key_importance, self._value_importance = zeros(2, geometry.heads, size, size)
        self._distances, self._at_first = zeros(geometry.heads, len(self._edges) - 1), zeros(geometry.heads)

    @property
    def sums(self) -> list[Tensor]:
        inputs = [self._key_inputs, self._value_inputs, self._first_inputs]
        by_head = [self._key_importance, self._value_importance, self._distances, self._at_first, self._sink_shares]
        return [*inputs, *by_head]

    def add(self, batch: Attended) -> None:
        rows, heads, context = _queries(batch.answers), len(batch.query), int(self._edges[-1])
        gradient = _tempered(batch.gradient[:, rows], batch.answers[rows])
        query, unrotated_query = batch.query[:, rows], batch.unrotated_query[:, rows]
        first, bin_count = batch.positions == 0, self._distances.shape[1]
        # With the documents laid out further apart than the context, a distance says which keys a query sees.
        places = batch.positions + 2 * context * first.cumsum(0)
        distances = places[rows, None] - places
        bias = torch.where((distances >= 0) & (distances <= context), 0.0, -torch.inf)
        bins = torch.bucketize(distances.clamp(0, context - 1), self._edges, right=True) - 1
        bins = bins.masked_fill(first, bin_count).flatten()  # What goes to a first token is put in one more bin.
        by_key, by_value = gradient.new_zeros(2, len(first))
        by_query, by_output = gradient.new_zeros(2, heads, len(rows))
        is_late = (batch.positions[rows] >= _WELL_INTO_A_TEXT).float()
        self._sink_shares[1] += is_late.sum()
        query_sizes, gradient_sizes = unrotated_query.square().sum(-1), gradient.square().sum(-1)
        for head in range(heads):  # One at a time, so that its scores stay in the processor's cache.
            key, value = (each[head * len(each) // heads] for each in (batch.key, batch.value))
            shares = torch.addmm(bias, query[head], key.T).softmax(-1)
            effects = gradient[head] @ value[:, : gradient.shape[-1]].T
            effects -= (shares * effects).sum(-1, keepdim=True)
            effects *= shares
            self._sink_shares[0, head] += is_late @ shares @ first.float()
            shares *= ~first
            weights = effects.square_()
            by_query[head] = weights.sum(1)
            by_key += weights.mul_(query_sizes[head, :, None]).sum(0)
            totals = bins.bincount(weights.flatten(), bin_count + 1)
            self._distances[head] += totals[:-1]
            self._at_first[head] += totals[-1]
            squares = shares.square_()
            by_output[head] = squares.sum(1)
            by_value += gradient_sizes[head] @ squares
        inputs = functional.pad(batch.inputs, (0, 1), value=1.0)
        # The root, or a few delimiters would be all that the values serve. For keys that harms lookups.
        evener = by_value.sqrt() * by_value.sum() / by_value.sqrt().sum().clamp(min=1e-30)
        _add_moment(self._key_inputs, inputs, by_key * ~first)
        _add_moment(self._value_inputs, inputs, evener)
        _add_moment(self._first_inputs, inputs[first], inputs.new_ones(()))
        _add_moment(self._key_importance, unrotated_query, by_query)
        _add_moment(self._value_importance, gradient, by_output)

    def result(self) -> Statistics:
        def with_first_tokens(moment: Tensor) -> Tensor:
            usual, first = (each / each[-1, -1].clamp(min=1e-30) for each in (moment, self._first_inputs))
            mixed = usual + FIRST_TOKEN_WEIGHT * first
            return mixed / mixed[-1, -1]

        edges = self._edges.float()
        # A first token lies at every distance alike.
        measured = self._distances + FIRST_TOKEN_WEIGHT * self._at_first[:, None] * edges.diff() / edges[-1]
        prior = edges.log1p().diff()
        distances = functional.normalize(measured, p=1, eps=1e-30).lerp(prior / prior.sum(), _PRIOR_SHARE)
        return Statistics(
            key_inputs=with_first_tokens(self._key_inputs),
            value_inputs=with_first_tokens(self._value_inputs),
            key_importance=self._key_importance.clone(),
            value_importance=self._value_importance.clone(),
            distances=functional.normalize(distances, p=1),
            first_input=self._first_inputs[-1] / self._first_inputs[-1, -1],
            sink_shares=self._sink_shares[0] / self._sink_shares[1].clamp(min=1),
        )


def _queries(answers: Tensor) -> Tensor:
    """Half of a sample are answers, where there are that many."""
    every = torch.arange(len(answers), device=answers.device)
    if len(answers) <= _MOST_TOKENS_IN_FULL:
        return every
    return torch.cat([part[:: 1 + 2 * len(part) // _SAMPLED_QUERIES] for part in (every[answers], every[~answers])])


def _tempered(gradient: Tensor, answers: Tensor) -> Tensor:
    """Each token's squared gradient gives way to its root, so that a few tokens aren't the whole estimate."""
    squares = gradient.square().sum((0, 2)).clamp(min=1e-30)
    weights = squares.sqrt() / squares.sqrt().mean() * torch.where(answers, ANSWER_WEIGHT, 1)
    return gradient * ((weights * squares.median()).sqrt() / squares.sqrt())[:, None]


def _add_moment(total: Tensor, rows: Tensor, weights: Tensor) -> None:
    """One factor on both sides, so that the sum stays positive even if the product rounds it."""
    weighted = rows * weights.sqrt()[..., None]
    total += weighted.mT @ weighted
