"""Refine every block's attention together, so that the predictions match the original model's.

A block's own error can't show what the layers above make of it. Copying from the context, which takes heads in
two layers, recovers mostly here.

The first block is left as it is. It marks a text's first token for the attention sink, and predictions have no
gradient for how near a token is to gaining or losing that mark.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from uptrain.convert.fit.blocks import Architecture, Block
from uptrain.convert.fit.calibration import Batches
from uptrain.convert.fit.curvature import projection_curvatures
from uptrain.convert.fit.descent import Descent, schedule
from uptrain.convert.fit.effort import Plan
from uptrain.convert.fit.predictions import divergence_gradient, fisher_gradients
from uptrain.convert.fit.replay import Replay
from uptrain.convert.fit.workspace import Workspace
from uptrain.runtime.progress import progress_bar

# All the matrices' steps together, as a share of the square root of the KL divergence that is left.
_STEP_SIZE = 0.035


def step_size(divergence: float, matrices: int) -> float:
    return _STEP_SIZE * (min(1.0, max(0.0, divergence)) / matrices) ** 0.5


class ModelPass:
    """A model that fits easily in memory stays there. Any other is read block by block, with its state on disk."""

    def __init__(self, target: Architecture, block_of: Callable[[int], Block], workspace: Workspace) -> None:
        self.model, self.layers, self.workspace = target.model, range(target.geometry.layers), workspace
        self.target, self.replay = target, Replay(workspace)
        self.trained = self.layers[1:]
        self.resident = self.model.fits(torch.float32)
        self.block_of = cache(block_of) if self.resident else block_of
        self.descents: dict[int, list[Descent]] = {}

    def refine(
        self, batches: Batches, targets: Tensor, start_divergence: float, plan: Plan, generator: torch.Generator
    ) -> None:
        """`targets` are the original model's last hidden states."""
        size = step_size(start_divergence, 4 * len(self.trained))
        with progress_bar("Refining the whole model", plan.model_steps, "steps") as bar:
            self._measure(batches[: plan.curvature], generator)
            for batch, share in enumerate(schedule(plan.model_steps)):
                self._step(batches.token_ids[batch], batches.positions[batch], targets[batch], share * size)
                bar.update()

    def matrices(self, layer: int) -> list[Tensor]:
        return [descent.matrix for descent in self.descents[layer]]

    def _measure(self, batches: Batches, generator: torch.Generator) -> None:
        hidden = self.workspace.scratch((len(self.layers) + 1, *batches.token_ids.shape, self.model.config.hidden_size))
        self.target.embed(batches.token_ids, hidden[0], batches.positions)
        gradients = fisher_gradients(self.model, self.block_of, hidden, batches, generator)
        for layer in reversed(self.trained):
            block = self.block_of(layer)
            curvatures = projection_curvatures(
                block, hidden[layer], batches.positions, lambda batch, _: gradients[batch], gradients
            )
            self.descents[layer] = [
                Descent(matrix, curvature, generator, self._keep)
                for matrix, curvature in zip(block.matrices(), curvatures, strict=True)
            ]

    def _keep(self, tensor: Tensor) -> Tensor:
        return tensor if self.resident else self.workspace.scratch(tensor.shape).copy_(tensor)

    def _step(self, token_ids: Tensor, positions: Tensor, targets: Tensor, size: float) -> None:
        def current(layer: int) -> Block:
            return self.block_of(layer).trainable(self.matrices(layer))

        inputs = [self.block_of(0)(self.target.embed(token_ids[None], positions=positions)[0], positions)]
        traces = {}
        for layer in self.trained:
            block = current(layer)
            if self.resident:
                outputs = traces[layer] = block(inputs[-1], positions)
            else:
                with torch.no_grad(), self.replay.recording(layer, block):
                    outputs = block(inputs[-1], positions)
            inputs.append(outputs.detach().requires_grad_())
        with self.model.fast_products():
            inputs[-1].grad = divergence_gradient(self.model, inputs[-1], targets)
        for layer in reversed(self.trained):
            block = self.block_of(layer) if self.resident else self.replay.replaying(layer, current(layer))
            outputs = traces.pop(layer) if self.resident else block(inputs[-2], positions)
            outputs.backward(inputs.pop().grad)
            with self.model.fast_products():
                for descent, gradient in zip(self.descents[layer], block.gradients(), strict=True):
                    descent.step(gradient, size)
