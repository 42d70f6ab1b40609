"""Refine one block's attention, so that its output matches the original model's."""

import torch
from torch import Tensor

from uptrain.convert.fit.blocks import Block
from uptrain.convert.fit.curvature import projection_curvatures
from uptrain.convert.fit.descent import Descent, schedule
from uptrain.convert.fit.objective import Objective

# As shares of the error that the block's conversion adds, in the order of `Projections`.
_STEP_SIZES = (0.03, 0.03, 0.06, 0.06)


def refine_block(
    block: Block,
    original: Block,
    objective: Objective,
    inputs: Tensor,
    targets: Tensor,
    positions: Tensor,
    steps: int,
    curvature_batches: int,
    generator: torch.Generator,
) -> list[Tensor]:
    """New matrices, after a step on each of the first batches.

    `inputs` are the converted model's own hidden states, so earlier losses are corrected too.
    """
    own_error = objective(block(inputs[0], positions[0]), original(inputs[0], positions[0])).item()
    curvatures = projection_curvatures(
        block, inputs[:curvature_batches], positions, lambda _, out: objective.probe(out, generator)
    )
    descents = [
        Descent(matrix, curvature, generator, keep=torch.clone)
        for matrix, curvature in zip(block.matrices(), curvatures, strict=True)
    ]
    del curvatures
    for step, share in enumerate(schedule(steps)):
        block.trainable(descent.matrix for descent in descents)
        objective(block(inputs[step], positions[step]), targets[step]).backward()
        with block.architecture.model.fast_products():
            for descent, gradient, size in zip(descents, block.gradients(), _STEP_SIZES, strict=True):
                descent.step(gradient, share * size * own_error)
    return [descent.matrix for descent in descents]
