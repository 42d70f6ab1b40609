"""Find the layers that lose least to a sliding window, by trying them.

Layers stand in for each other, so no score of single layers finds the few that recall needs. A trial is cheap because
it runs only the end of a text, against the source's own keys and values for the rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from uptrain.checkpoint.attention import padded_attention
from uptrain.checkpoint.blockwise import BlockwiseModel, StandIn
from uptrain.convert.fit.blocks import Block
from uptrain.data.packed import Packed
from uptrain.runtime.hardware import mapped_zeros
from uptrain.runtime.progress import progress_bar
from uptrain.targets.converter import Sight

# In tokens, before and after a text's first answer. That is some prose, and about seven questions.
_BEFORE, _AFTER = 80, 96
# Of the layers still to be chosen, so that the last few, which matter most, are taken one by one.
_SHARE_TAKEN_IN_A_ROUND = 1 / 3
# Beside the mean KL of the other tokens. It has not been tuned.
_WEIGHT_OF_ANSWERS = 0.5


@dataclass(frozen=True)
class _Text:
    positions: Tensor
    answers: Tensor
    """Of its end alone."""
    states: Tensor
    """What the source gives each block, [layers + 1, tokens, hidden]."""

    @property
    def start_of_end(self) -> int:
        return len(self.positions) - len(self.answers)


@torch.no_grad()
def cheapest_layers(
    model: BlockwiseModel, texts: Sequence[Packed], scratch: Path, count: int, sight: Callable[[int, bool], Sight]
) -> list[int]:
    """`sight` gives a layer's attention, with or without the window. Ties go to the earlier layer."""
    left, chosen = list(range(model.config.num_hidden_layers)), list[int]()
    with progress_bar("Trying windows", count, "layers") as bar:
        read = _read(model, texts, scratch)
        while len(chosen) < count:
            losses = _losses(model, read, left, sight)
            taken = max(1, round(_SHARE_TAKEN_IN_A_ROUND * (count - len(chosen))))
            chosen += [left[place] for place in losses.argsort(stable=True)[:taken]]
            left = [layer for layer in left if layer not in chosen]
            bar.update(taken)
    return sorted(chosen)


def _read(model: BlockwiseModel, texts: Sequence[Packed], scratch: Path) -> list[_Text]:
    layers, read = model.config.num_hidden_layers, []
    for text in (each.to(model.device) for each in texts):
        first_answer = int(text.answers.int().argmax()) or len(text.answers)
        start, stop = max(1, first_answer - _BEFORE), first_answer + _AFTER
        embedded = model.embed(text.token_ids[:stop], text.positions[:stop])
        states = mapped_zeros(scratch, (layers + 1, *embedded.shape))
        states[0].copy_(embedded)
        read.append(_Text(text.positions[:stop], text.answers[start:stop], states))
    for layer in range(layers):
        block = Block(model, layer)
        for each in read:
            each.states[layer + 1].copy_(block(each.states[layer], each.positions))
    return read


def _losses(model: BlockwiseModel, texts: list[_Text], left: list[int], sight: Callable[[int, bool], Sight]) -> Tensor:
    """For each of `left`, with a window in it and in every layer that isn't left.

    Each block is read once. A text's first row has no window in any of `left`, and each trial branches off from it.
    """
    ends = [text.states[0, None, text.start_of_end :] for text in texts]
    for layer in range(model.config.num_hidden_layers):
        block, windowed = Block(model, layer), sight(layer, True)
        whole = sight(layer, False) if layer in left else None
        for number, (text, rows) in enumerate(zip(texts, ends, strict=True)):
            run = partial(_through, block, text.states[layer], text)
            ends[number] = torch.cat([run(whole, rows), run(windowed, rows[:1])]) if whole else run(windowed, rows)
    return torch.stack([_divergences(model, text, rows[1:]) for text, rows in zip(texts, ends, strict=True)]).sum(0)


def _through(block: Block, inputs: Tensor, text: _Text, sight: Sight, rows: Tensor) -> Tensor:
    """`rows` are versions of the text's end, [rows, tokens, hidden]."""
    model, place, start = block.model, block.family.attention, text.start_of_end
    real: nn.Module = block.module.get_submodule(place)
    cos, sin = model.rotary(inputs.to(model.device), text.positions[None])
    distances = text.positions[start:, None] - text.positions
    mask = (distances >= 0) & (distances < (sight.window or torch.inf))

    def heads(matrix: Tensor, hidden: Tensor, turned_as: slice | None = None) -> Tensor:
        found = _projected(matrix, hidden).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2)
        if turned_as:
            return apply_rotary_pos_emb(found, found[:, :0], cos[:, turned_as], sin[:, turned_as])[0].to(found.dtype)
        return found

    def attend(hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        before = block.module.get_submodule("input_layernorm")(inputs[None, :start].to(model.device))
        query, key, value, output = sight.matrices
        cached = heads(key, before, slice(start)), heads(value, before)
        hidden, end, mixed = hidden_states.view(rows.shape), slice(start, None), []
        for q, *own in zip(heads(query, hidden, end), heads(key, hidden, end), heads(value, hidden), strict=True):
            k, v = (torch.cat([old, new[None]], dim=2) for old, new in zip(cached, own, strict=True))
            mixed.append(padded_attention(real, q[None], k, v, mask, scaling=real.scaling, s_aux=sight.sinks)[0])
        return _projected(output, torch.cat(mixed, dim=1).flatten(2)), None

    block.module.set_submodule(place, StandIn(attend))
    outputs = block(rows.flatten(0, 1), text.positions[start:].repeat(len(rows)))
    block.module.set_submodule(place, real)
    return outputs.view(rows.shape)


def _projected(matrix: Tensor, hidden: Tensor) -> Tensor:
    return functional.linear(hidden, matrix[:, :-1], matrix[:, -1])


def _divergences(model: BlockwiseModel, text: _Text, rows: Tensor) -> Tensor:
    answers = text.answers.float()
    on_prose, on_answers = (functional.normalize(each, p=1, dim=0) for each in (1 - answers, answers))
    weights = on_prose + _WEIGHT_OF_ANSWERS * on_answers
    with model.fast_products():
        wanted = model.logits(text.states[-1, text.start_of_end :]).log_softmax(-1)
        found = (model.logits(row).log_softmax(-1) for row in rows)
        return torch.stack([(wanted.exp() * (wanted - each)).sum(-1) @ weights for each in found])
