"""Refit the output projection by ridge regression, on what the shared heads really attend to.

The closed form takes each head's attention pattern to be unchanged. Much of what that misses is a constant offset,
or otherwise linear in the heads' outputs, and so is part of the error that comes up from the layers below.
"""

import torch
from torch import Tensor

from uptrain.convert.fit.blocks import Block
from uptrain.convert.fit.objective import token_sizes
from uptrain.targets.solving.attention import Projections

# The closed form's answer counts for as much as this many tokens for each of the projection's columns.
_PRIOR_TOKENS_PER_COLUMN = 6
# If a first token fails to become the attention sink, the whole text after it is lost.
_FIRST_TOKEN_WEIGHT = 20


@torch.no_grad()
def refit_output(block: Block, inputs: Tensor, targets: Tensor, positions: Tensor) -> Projections:
    """`targets` are the original model's hidden states just after this block's attention."""
    matrices = block.matrices()
    columns = matrices.output.shape[1]
    moment, correlation = matrices.output.new_zeros(columns, columns), torch.zeros_like(matrices.output)
    weights, usual = moment.new_ones(inputs.shape[1]), moment.new_zeros(columns)
    weights[block.architecture.layout.first_tokens] = _FIRST_TOKEN_WEIGHT
    for batch, wanted, places in zip(inputs, targets, positions, strict=True):
        heads, attended = block.attend(batch, places)
        wanted = wanted.to(attended.device)
        # Errors are relative, or huge activations would be all that is fitted: the sink's, or a stray one.
        sizes = torch.maximum(token_sizes(wanted), token_sizes(attended))
        heads = heads / sizes
        weighted = heads * weights.sqrt()[:, None]
        with block.architecture.model.fast_products():
            moment.addmm_(weighted.T, weighted)
            correlation.addmm_(((wanted - attended) / sizes).T * weights.sqrt(), weighted)
        usual += heads.square().mean(0) / len(inputs)
    ridge = usual.median() * _PRIOR_TOKENS_PER_COLUMN * columns
    moment.diagonal().add_(ridge.clamp(min=1e-30))
    correction = torch.linalg.solve_ex(moment, correlation, left=False).result
    return matrices._replace(output=matrices.output + correction)
