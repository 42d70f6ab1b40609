"""Put a constant logit in the place of the first token, which a window loses sight of.

The real sink's score follows the query, and a constant doesn't. But the softmax sees only differences, so the part of
the sink's key that hardly turns within the window is subtracted from every other key. Its value is subtracted from
every value, and added back by O's bias. Both need true biases: with linear stand-ins for them, ten windowed layers of
SmolLM2-135M had a KL of 0.19 in place of 0.03.
"""

import torch
from torch import Tensor
from torch.nn import functional

from uptrain.targets.solving.attention import FIRST_TOKEN_WEIGHT, Projections, Statistics
from uptrain.targets.solving.rotation import Rows

NO_SINK = -1e4
# Of the attention that goes to the first token. Earlier layers build the sink, and a constant logit stops them.
_LEAST_SHARE_OF_A_SINK = 0.15
# Ten times this is slightly worse on SmolLM2-135M.
_RIDGE = 1e-3


def with_sinks(
    matrices: Projections, rows: Rows, frequencies: Tensor, statistics: Statistics, window: int, scale: float
) -> tuple[Projections, Tensor]:
    """The matrices have biases, and `scale` is the scores'. Also returns each head's logit."""
    query, key, value, output = (each.double() for each in matrices)
    heads = len(query) // len(rows)
    if statistics.sink_shares.mean() < _LEAST_SHARE_OF_A_SINK:
        return matrices, torch.full([heads], NO_SINK, device=query.device)
    first, usual, is_first = _first_and_usual_inputs(statistics)

    def by_query_head(cached: Tensor) -> Tensor:
        return cached.view(-1, len(rows), 1).repeat_interleave(len(query) // len(key), dim=0)

    speeds = functional.pad(frequencies, (0, 1)).to(key)[rows.waves, None]
    turn = torch.exp(1j * speeds * torch.arange(window).to(key)).mean(1, keepdim=True)
    sink_key, sink_value = key @ first, value @ first
    shift = sink_key * turn.abs().square().repeat(len(key) // len(rows), 1)[:, 0]
    left = by_query_head(sink_key - shift)
    logits = (query @ usual).view_as(left) * (turn.real * left + turn.imag * rows.quarter_back(left))
    # While the first token is in the window it would be a second sink, so it gets the key of any other token.
    key += torch.outer(key @ usual - sink_key, is_first)
    key[:, -1] -= shift
    value[:, -1] -= sink_value
    output[:, -1] += output[:, :-1] @ by_query_head(sink_value).flatten()
    return Projections(*(each.float() for each in (query, key, value, output))), scale * logits.sum((1, 2)).float()


def _first_and_usual_inputs(statistics: Statistics) -> tuple[Tensor, Tensor, Tensor]:
    """The mean of each, and a row that reads 1 from first tokens and 0 from others, as nearly as a row can."""
    moment = (statistics.key_inputs + statistics.value_inputs).double() / 2
    first = statistics.first_input.double()
    usual = moment[-1] + FIRST_TOKEN_WEIGHT * (moment[-1] - first)
    moment.diagonal()[:-1] += _RIDGE * moment.diagonal().median()
    reader = torch.linalg.solve(moment, first)
    reader[-1] -= reader @ usual
    return first, usual, reader / (reader @ first)
