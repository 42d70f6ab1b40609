"""How much a change to an attention projection matters.

For a change D to a matrix, a loss grows by about trace(outputs @ D @ inputs @ D.T): the Kronecker-factored
approximation of Martens and Grosse 2015. Both factors come from back-propagating random gradients, so they take
in the attention pattern, the softmax and the layers above without any of those being modelled here.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from uptrain.convert.fit.blocks import Block

_EMPHASIS_FOR_STEPS = 0.4


@dataclass(frozen=True)
class Curvature:
    inputs: Tensor
    """[columns, columns]: the inputs' second moment, with tokens weighted by how much they matter."""
    input_mean: Tensor
    """[columns], under the same weights."""
    outputs: Tensor
    """[parts, rows, rows]: the covariance of the outputs' gradients, one part for each head."""
    tokens: int
    """How many it was measured on."""


def weights_for_steps(squares: Tensor) -> Tensor:
    """Evener than the squares, or a few tokens would be the whole estimate.

    None gets less than its true share, though. The sink's key and value are read by every token, and hold most of it.
    """
    weights = squares**_EMPHASIS_FOR_STEPS
    return weights.maximum(squares * (weights.sum() / squares.sum().clamp(min=1e-30)))


class CurvatureSum:
    def __init__(self, linear: nn.Linear, part_size: int, weights_of: Callable[[Tensor], Tensor]) -> None:
        """`weights_of` turns the squared lengths of a batch's gradients into its tokens' weights."""
        self._weights_of, self._has_bias = weights_of, linear.bias is not None
        columns = linear.in_features + self._has_bias
        self._inputs = linear.weight.new_zeros(columns, columns)
        self._input_sum = linear.weight.new_zeros(columns)
        self._outputs = linear.weight.new_zeros(linear.out_features // part_size, part_size, part_size)
        self._weight = linear.weight.new_zeros(())
        self._tokens = 0

    def add(self, inputs: Tensor, gradient: Tensor) -> None:
        """Both are [rows, length, features]."""
        inputs = functional.pad(inputs.detach().flatten(0, 1).float(), (0, int(self._has_bias)), value=1.0)
        gradient = gradient.flatten(0, 1).float()
        weights = self._weights_of(gradient.square().sum(-1))
        self._inputs.addmm_(inputs.T * weights, inputs)
        self._input_sum += weights @ inputs
        self._weight += weights.sum()
        parts = gradient.unflatten(1, (len(self._outputs), -1)).transpose(0, 1)
        self._outputs.baddbmm_(parts.mT, parts)
        self._tokens += len(inputs)

    def result(self, loss_tokens: int | None = None) -> Curvature:
        """`loss_tokens` is how many tokens the loss summed over, if those are not the ones that were added."""
        weight, tokens = self._weight.clamp(min=1e-30), loss_tokens or self._tokens
        return Curvature(self._inputs / weight, self._input_sum / weight, self._outputs / tokens, self._tokens)


class Call(NamedTuple):
    module: nn.Module
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    output: Tensor


@contextmanager
def watching(modules: Sequence[nn.Module]) -> Iterator[list[Call]]:
    """Record each call to the modules, so that gradients can be taken at their outputs."""
    calls: list[Call] = []

    def record(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> Any:
        tensor = output[0] if isinstance(output, tuple) else output
        calls.append(Call(module, arguments, keywords, tensor.requires_grad_()))
        return output if isinstance(output, tuple) else tensor.clone()  # OLMo clips it in place.

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
        yield calls


def projection_curvatures(
    block: Block,
    inputs: Tensor,
    positions: Tensor,
    upstream: Callable[[int, Tensor], Tensor],
    downstream: Tensor | None = None,
) -> list[Curvature]:
    """All four projections' curvatures, given each batch's gradient as `upstream(batch, output)`.

    The gradients at the block's inputs are written to `downstream`, if there is one.
    """
    *by_head, output = block.linears
    sizes = dict.fromkeys(by_head, block.architecture.geometry.head_dim) | {output: output.out_features}
    sums = {linear: CurvatureSum(linear, size, weights_for_steps) for linear, size in sizes.items()}
    for batch, stored in enumerate(inputs):
        hidden = stored.detach().requires_grad_(downstream is not None)
        with watching(block.linears) as calls:
            result = block(hidden, positions[batch])
        wanted = [call.output for call in calls] + [hidden] * (downstream is not None)
        gradients = torch.autograd.grad(result, wanted, upstream(batch, result).to(result))
        for call, gradient in zip(calls, gradients, strict=False):
            sums[call.module].add(call.arguments[0], gradient)
        if downstream is not None:
            downstream[batch] = gradients[-1]
    return [total.result() for total in sums.values()]
