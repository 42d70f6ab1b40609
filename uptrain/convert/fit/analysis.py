"""Measure what in each of the source's blocks matters to its predictions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from uptrain.convert.fit.blocks import Architecture, Block
from uptrain.convert.fit.calibration import Batches
from uptrain.convert.fit.curvature import watching
from uptrain.convert.fit.linear_source import LinearSource
from uptrain.convert.fit.objective import token_sizes
from uptrain.convert.fit.predictions import fisher_gradients
from uptrain.convert.fit.statistics import Attended, StatisticsSum
from uptrain.errors import UserError
from uptrain.targets.converter import Converter
from uptrain.targets.solving.attention import Projections, Statistics

_WATCHED_ATTENTION = "uptrain_watched"


@dataclass(frozen=True)
class Analysis:
    layer: int
    statistics: Statistics
    sensitivity: Tensor
    """[hidden, hidden]: which directions of the block's output matter."""
    linear: Projections | None
    """The matrices that stand in for biases and head norms, if the target has no place for those."""


def analyse(
    source: Architecture,
    converter: Converter,
    batches: Batches,
    hidden: Tensor,
    context: int,
    generator: torch.Generator,
) -> Iterator[Analysis]:
    """Back-propagate through one block at a time, last first. `hidden` is as for `fisher_gradients`."""
    device, size, length = source.model.device, hidden.shape[-1], hidden.shape[-2]
    gradients = fisher_gradients(source.model, source.block, hidden, batches, generator)
    if not gradients.isfinite().all():
        raise UserError("The source model gives non-finite predictions. Its weights are damaged.")
    rows = converter.source_rows(device)
    for layer in reversed(range(len(hidden) - 1)):
        block = source.block(layer)
        query, *_, output = block.linears
        statistics = StatisticsSum(source.geometry, size, source.mask[:length, :length], context)
        linear = LinearSource(block) if converter.needs_linear_source and LinearSource.differs_from(block) else None
        sensitivity = torch.zeros(size, size, device=device)
        for number, (stored, gradient) in enumerate(zip(hidden[layer], gradients, strict=True)):
            inputs, upstream = stored.detach().requires_grad_(), gradient.to(device)
            positions, answers = (each[number].to(device) for each in (batches.positions, batches.answers))
            with watching([query, output]) as calls, _watching_heads(block) as heads:
                outputs = block(inputs, positions)
            normed, mixed = (call.arguments[0] for call in calls)
            at_heads, at_inputs = torch.autograd.grad(outputs, [mixed, inputs], upstream)
            gradient.copy_(at_inputs)
            # Read after the call, since some RoPE types change with the length.
            angles = source.rotary.inv_freq.to(device)[:, None] * positions
            rotated_query, key, value, scale = heads
            unrotated = [rows.unrotated(each, angles, converter.rope_gain**0.5) for each in (rotated_query, key)]
            at_heads = at_heads[0].float().unflatten(-1, (len(rotated_query), -1)).transpose(0, 1)
            normed = normed[0].detach().float()
            seen = Attended(
                normed, unrotated[0] * scale, rotated_query * scale, key, value, at_heads, positions, answers
            )
            # Directions alone, because a few tokens have huge gradients and would be the whole estimate.
            directions = functional.normalize(upstream * token_sizes(outputs.detach()), dim=-1)
            with source.model.fast_products():
                statistics.add(seen)
                sensitivity.addmm_(directions.T, directions)
            if linear:
                linear.add(normed, *unrotated)
        found = statistics.result()
        yield Analysis(layer, found, sensitivity, linear.result(converter, found, context) if linear else None)


@contextmanager
def _watching_heads(block: Block) -> Iterator[list[Any]]:
    """Record the queries, keys, values and scale that reach the kernel, after whatever the family does to them."""
    seen: list[Any] = []

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
        seen.extend([*(each[0].detach().float() for each in (query, key, value)), options["scaling"]])
        return sdpa_attention_forward(module, query, key, value, *rest, **options)

    AttentionInterface.register(_WATCHED_ATTENTION, attend)
    config = block.architecture.config
    usual, config._attn_implementation = config._attn_implementation, _WATCHED_ATTENTION
    try:
        yield seen
    finally:
        config._attn_implementation = usual
