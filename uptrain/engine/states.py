"""The hidden states between blocks, and how far the student's are from the teacher's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from uptrain.families import blocks_of


@contextmanager
def block_states(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Collect the first block's input and then each block's output, [rows, tokens, hidden]."""
    states: list[Tensor] = []
    blocks = blocks_of(model)
    with ExitStack() as hooks:
        hooks.enter_context(blocks[0].register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])))
        for block in blocks:
            hooks.enter_context(
                block.register_forward_hook(lambda _, __, out: states.append(out[0] if isinstance(out, tuple) else out))
            )
        yield states


def scale_between(found: list[Tensor], wanted: list[Tensor]) -> Tensor:
    """A target may have rescaled all the hidden states, and the embeddings show by how much."""
    return wanted[0].float().norm() / found[0].detach().float().norm().clamp(min=1e-30)


def relative_errors(found: list[Tensor], wanted: list[Tensor]) -> Tensor:
    """[layers, rows, tokens]. Lengths and not their squares, which a few delimiters would rule."""
    scale = scale_between(found, wanted)
    errors = [
        (scale * ours.float() - theirs).norm(dim=-1) / theirs.float().norm(dim=-1).clamp(min=1e-6)
        for ours, theirs in zip(found[1:], wanted[1:], strict=True)
    ]
    return torch.stack(errors)
