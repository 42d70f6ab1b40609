"""Refine the first block, whose attention is what tells a text's first token from all the others.

The attention sink grows from that mark. A first token that misses it takes the whole text down with it, and a second
token that gets it becomes a sink too. Ordinary text shows too few openings to hold it in place.
"""

from dataclasses import replace

import torch
from torch import Tensor

from uptrain.convert.fit.block_pass import refine_block
from uptrain.convert.fit.blocks import Block
from uptrain.convert.fit.calibration import opening_batches
from uptrain.convert.fit.effort import Plan
from uptrain.convert.fit.objective import Objective
from uptrain.convert.fit.workspace import Workspace


def refine_first_block(
    block: Block,
    original: Block,
    objective: Objective,
    windows: Tensor,
    plan: Plan,
    workspace: Workspace,
    generator: torch.Generator,
) -> list[Tensor]:
    """New matrices. No blocks lie below this one, so batches of its own cost little."""
    vocabulary = original.architecture.config.vocab_size
    layout, token_ids = opening_batches(windows, plan.first_block_steps, vocabulary, generator.initial_seed())
    source = original.architecture.with_layout(layout)
    original = replace(original, architecture=source)
    block = replace(block, architecture=block.architecture.with_layout(layout))
    inputs, targets = (workspace.scratch((*token_ids.shape, source.config.hidden_size)) for _ in range(2))
    original.advance(targets.copy_(source.embed(token_ids, inputs)))
    positions = layout.positions.expand_as(token_ids)
    return refine_block(
        block, original, objective, inputs, targets, positions, plan.first_block_steps, plan.curvature, generator
    )
