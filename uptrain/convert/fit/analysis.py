"""Measure what in each of the source's blocks matters to its predictions."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from uptrain.checkpoint.attention import padded_attention
from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.convert.fit.blocks import Block, watching
from uptrain.convert.fit.linear_source import LinearSource
from uptrain.convert.fit.statistics import Attended, StatisticsSum
from uptrain.convert.fit.text import FitText
from uptrain.data.generated import sample
from uptrain.data.packed import Packed
from uptrain.errors import UserError
from uptrain.runtime.hardware import mapped_zeros
from uptrain.runtime.launch import Launch
from uptrain.runtime.progress import progress_bar
from uptrain.targets.converter import Converter
from uptrain.targets.solving.attention import Projections, Statistics

_WATCHED_ATTENTION = "uptrain_watched"
# Logits are the largest tensors here by far.
_TOKENS_AT_ONCE = 144
# An answer that the model is sure of has no gradient, so wrong ones are drawn more often. It has not been tuned.
_ANSWER_TEMPERATURE = 2.0


def analyse(
    model: BlockwiseModel, converter: Converter, text: FitText, context: int, seed: int, launch: Launch, scratch: Path
) -> Iterator[tuple[int, Statistics, Projections | None]]:
    """Back-propagate through one block at a time, last first.

    Yields each layer with its statistics, and with stand-ins for any biases and norms that the target has no place for.
    """
    device, size, layers = model.device, model.config.hidden_size, converter.geometry.layers
    numbers = range(launch.rank, len(text.calibration), launch.processes)
    windows = [text.calibration[number].to(device) for number in numbers]
    lengths = [len(window.positions) for window in windows]
    states = mapped_zeros(scratch, (layers + 1, sum(lengths), size))
    hidden = [state.split(lengths) for state in states]
    for window, embedded in zip(windows, hidden[0], strict=True):
        embedded.copy_(model.embed(window.token_ids, window.positions))
    for layer in _shown("Calibrating, forwards", range(layers)):
        states[layer + 1] = states[layer]
        Block(model, layer).advance(hidden[layer + 1], [window.positions for window in windows])
    gradients = hidden[-1]
    for number, window, last in zip(numbers, windows, gradients, strict=True):
        last.copy_(_sampled_gradient(model, last, window, np.random.default_rng([seed, number])))
    if launch.anywhere(not states[-1].isfinite().all()):
        raise UserError("The source model gives non-finite predictions. Its weights are damaged.")

    for layer in _shown("Calibrating, backwards", range(layers)[::-1]):
        block = Block(model, layer)
        statistics = StatisticsSum(converter.geometry, size, context, device)
        linear = LinearSource(block) if converter.needs_linear_source and LinearSource.differs_from(block) else None
        for window, inputs, gradient in zip(windows, hidden[layer], gradients, strict=True):
            seen, unrotated = _attended(block, converter, window, inputs, gradient)
            with model.fast_products():
                statistics.add(seen)
            if linear:
                linear.add(seen.inputs, *unrotated)
        launch.add_up(*statistics.sums, *(linear.sums if linear else ()))
        found = statistics.result()
        yield layer, found, linear.result(converter, found, context) if linear else None


def _shown(description: str, layers: range) -> Iterator[int]:
    with progress_bar(description, len(layers), "layers") as bar:
        for layer in layers:
            yield layer
            bar.update()


def _sampled_gradient(model: BlockwiseModel, last: Tensor, window: Packed, random: np.random.Generator) -> Tensor:
    """At the last block's output, for labels that the model draws itself. Its covariance is the Fisher matrix."""
    gradients, temperatures = [], torch.where(window.answers, _ANSWER_TEMPERATURE, 1.0)
    for rows, temperature in zip(last.split(_TOKENS_AT_ONCE), temperatures.split(_TOKENS_AT_ONCE), strict=True):
        outputs = rows.detach().requires_grad_()
        with model.fast_products():
            logits = model.logits(outputs)
            labels = sample(logits.detach() / temperature[:, None], torch.from_numpy(random.random(len(logits))))
            gradients += torch.autograd.grad(functional.cross_entropy(logits, labels, reduction="sum"), outputs)
    return torch.cat(gradients)


def _attended(
    block: Block, converter: Converter, window: Packed, inputs: Tensor, gradient: Tensor
) -> tuple[Attended, list[Tensor]]:
    """Also returns the unrotated queries and keys. `gradient` is moved from the block's output to its input."""
    device, inputs = block.model.device, inputs.detach().requires_grad_()
    query_linear, *_, output_linear = block.linears
    with watching([query_linear, output_linear]) as calls, _watching_heads(block) as heads:
        outputs = block(inputs, window.positions)
    at_heads, at_inputs = torch.autograd.grad(outputs, [calls[output_linear][0], inputs], gradient.to(device))
    gradient.copy_(at_inputs)
    # Read after the call, since some RoPE types change with the length.
    angles, rows = block.model.rotary.inv_freq[:, None] * window.positions, converter.source_rows(device)
    query, key, value, scale = heads
    unrotated = [rows.unrotated(each, angles, converter.rope_gain**0.5) for each in (query, key)]
    at_heads = at_heads[0].float().unflatten(-1, (len(query), -1)).transpose(0, 1)
    normed = calls[query_linear][0][0].detach().float()
    seen = Attended(normed, unrotated[0] * scale, query * scale, key, value, at_heads, window.positions, window.answers)
    return seen, unrotated


@contextmanager
def _watching_heads(block: Block) -> Iterator[list[Any]]:
    """Record the queries, keys, values and scale that reach the kernel, after whatever the family does to them."""
    seen: list[Any] = []

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
        seen.extend([*(each[0].detach().float() for each in (query, key, value)), options["scaling"]])
        return padded_attention(module, query, key, value, *rest, **options)

    AttentionInterface.register(_WATCHED_ATTENTION, attend)
    config = block.model.config
    usual, config._attn_implementation = config._attn_implementation, _WATCHED_ATTENTION
    try:
        yield seen
    finally:
        config._attn_implementation = usual
