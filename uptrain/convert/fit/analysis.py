"""Measure what in each of the source's blocks matters to its predictions."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from uptrain.convert.fit.blocks import Architecture, Block
from uptrain.convert.fit.curvature import Call, Curvature, CurvatureSum, watching
from uptrain.convert.fit.objective import token_sizes
from uptrain.convert.fit.predictions import fisher_gradients
from uptrain.errors import UserError

# A head that attends to one token has a saturated softmax, so its keys have no gradient and look free to change.
# The heads that copy from the context are like that. Scaling the scores down shows what their keys are worth.
_SOFTENING = 0.25


@dataclass(frozen=True)
class Analysis:
    layer: int
    block: Block
    keys: Curvature
    values: Curvature
    sensitivity: Tensor
    """[hidden, hidden]: which directions of the block's output matter."""


def analyse(source: Architecture, hidden: Tensor, soften: bool, generator: torch.Generator) -> Iterator[Analysis]:
    """Back-propagate through one block at a time, last first. `hidden` is as for `fisher_gradients`."""
    device = source.model.device
    gradients = fisher_gradients(source.model, source.block, hidden, generator)
    if not gradients.isfinite().all():
        raise UserError("The source model gives non-finite predictions. Its weights are damaged.")
    for layer in reversed(range(len(hidden) - 1)):
        block = source.block(layer)
        _, key, value, _ = block.linears
        keys = CurvatureSum(key, source.geometry.head_dim, weights_of=torch.sqrt)
        values = CurvatureSum(value, source.geometry.head_dim, weights_of=lambda squares: squares)
        sensitivity = torch.zeros(hidden.shape[-1], hidden.shape[-1], device=device)
        for stored, gradient in zip(hidden[layer], gradients, strict=True):
            inputs, upstream = stored.detach().requires_grad_(), gradient.to(device)
            with watching([value, block.module.get_submodule(source.family.attention)]) as calls:
                outputs = block(inputs)
            # Directions alone, because a few tokens have huge gradients and would be the whole estimate.
            directions = functional.normalize(upstream * token_sizes(outputs.detach()), dim=-1)
            sensitivity.addmm_(directions.T, directions)
            *at_calls, at_inputs = torch.autograd.grad(outputs, [*(call.output for call in calls), inputs], upstream)
            for call, at_call in zip(calls, at_calls, strict=True):
                if call.module is value:
                    values.add(call.arguments[0], at_call)
                else:
                    keys.add(*_key_gradient(block, call, at_call, _SOFTENING if soften else 1.0))
            gradient.copy_(at_inputs)
        yield Analysis(layer, block, keys.result(), values.result(), sensitivity)


def _key_gradient(block: Block, attention: Call, upstream: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Run the attention again with its keys scaled. Returns the key projection's input and its output's gradient."""
    _, key, _, _ = block.linears
    with (
        key.register_forward_hook(lambda _, __, keys: keys.detach() * scale),
        watching([key]) as calls,
        block.precision(),
    ):
        output, *_ = attention.module(*attention.arguments, **attention.keywords)
    return calls[0].arguments[0], torch.autograd.grad(output, calls[0].output, upstream)[0]
