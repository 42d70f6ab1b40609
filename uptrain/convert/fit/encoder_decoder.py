"""The closed form for both of the attentions in T5's decoder.

A decoder block is no function of its own input alone, so the whole model is in memory.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from uptrain.checkpoint.config import context_of, skeleton
from uptrain.checkpoint.loading import load_tokenizer
from uptrain.checkpoint.reader import Checkpoint
from uptrain.convert.fit.blocks import watching
from uptrain.convert.fit.closed_form import Solution
from uptrain.convert.fit.effort import Plan
from uptrain.convert.fit.text import corrupted_text
from uptrain.convert.fit.workspace import Workspace
from uptrain.data.generated import sample
from uptrain.data.spans import Corrupted, SpanCorruption
from uptrain.errors import UserError
from uptrain.runtime.hardware import free_memory
from uptrain.runtime.launch import Launch
from uptrain.settings import ConvertSettings
from uptrain.targets.converter import Converter
from uptrain.targets.solving.attention import Attention, Projections, Statistics
from uptrain.targets.solving.keys import Slots
from uptrain.targets.solving.shared_heads import SharedHeads

# The model in float32, and as much again for its activations.
_BYTES_PER_PARAMETER = 8


def solve_encoder_decoder(
    source: Checkpoint, converter: Converter, settings: ConvertSettings, plan: Plan, work: Path, launch: Launch
) -> Solution:
    if _BYTES_PER_PARAMETER * source.parameters > free_memory(launch.device):
        raise UserError("Fitting holds a T5 whole, and this one does not fit in memory. Use --method mean.")
    assert settings.calibration
    tokenizer, window = load_tokenizer(source), min(plan.window, context_of(source.config))
    # The decoder sees only a fifth as many tokens as a window has.
    plan = replace(plan, held_out=2 * plan.held_out, windows_per_step=2 * plan.windows_per_step)
    corruption, config = SpanCorruption(tokenizer, source.config), converter.config()
    text = corrupted_text(settings.calibration, tokenizer, corruption, plan, window, settings.seed)
    identity = {"source": source.fingerprint, "plan": vars(plan), "seed": settings.seed, "text": text.fingerprint}
    workspace = Workspace(work, identity | {"config": config})
    with launch.main_first(workspace.folder / "closed-form"):
        if not workspace.has("closed-form"):
            batches = [corruption.of_packed(each).to(launch.device) for each in text.calibration]
            shared = _shared(_whole(source, launch.device), converter, batches, settings.seed)
            workspace.save("closed-form", {f"{name}.weight": each.to(source.dtype) for name, each in shared.items()})
    results: dict[str, Any] = {"layers": [{}] * converter.geometry.layers}
    return Solution(config, workspace.tensors("closed-form"), results, text, workspace, window)


def _whole(source: Checkpoint, device: torch.device) -> PreTrainedModel:
    weights = {name: read().to(device, torch.float32) for name, read in source.tensors.items()}
    model = skeleton(source.config)
    model.load_state_dict(weights | {head: weights[embedding] for head, embedding in source.tied.items()}, assign=True)
    return model.requires_grad_(False)


def _moments(
    model: PreTrainedModel, linears: list[nn.Module], batches: list[Corrupted], seed: int
) -> tuple[dict[nn.Module, Tensor], dict[nn.Module, Tensor]]:
    """For each matrix, its inputs' second moment with a constant, and each head's Fisher matrix."""
    generator = torch.Generator().manual_seed(seed)
    inputs, importance = (dict.fromkeys(linears, torch.zeros(())) for _ in range(2))
    for batch in batches:
        with watching(linears) as calls:
            logits = model(**batch.inputs, use_cache=False).logits.flatten(0, 1)
        if not logits.isfinite().all():
            raise UserError("The model gives non-finite predictions. Its weights are damaged.")
        labels = sample(logits.detach(), torch.rand(len(logits), generator=generator))
        loss = functional.cross_entropy(logits, labels, reduction="sum")
        for linear, gradient in zip(
            linears, torch.autograd.grad(loss, [calls[each][1] for each in linears]), strict=True
        ):
            rows = functional.pad(calls[linear][0][0].detach(), (0, 1), value=1.0)
            # Lengths and not their squares, or a few tokens would be the whole estimate.
            inputs[linear] = inputs[linear] + rows.T * gradient[0].norm(dim=-1) @ rows
            heads = gradient[0].unflatten(1, (-1, model.config.head_dim)).transpose(0, 1)
            importance[linear] = importance[linear] + heads.mT @ heads
    return {linear: each / each[-1, -1].clamp(min=1e-30) for linear, each in inputs.items()}, importance


def _shared(model: PreTrainedModel, converter: Converter, batches: list[Corrupted], seed: int) -> dict[str, Tensor]:
    geometry, family, count = converter.geometry, converter.family, converter.config()["num_key_value_heads"]
    attentions = [
        (attention, [f"{family.blocks}.{layer}.{name}" for name in attention.projections])
        for layer in range(geometry.layers)
        for attention in family.attentions
    ]
    cached = [model.get_submodule(name) for _, names in attentions for name in names[1:3]]
    inputs, importance = _moments(model, cached, batches, seed)
    rows, frequencies = converter.source_rows(model.device), converter.frequencies.to(model.device)
    # Nothing rotates, so one distance stands for all.
    distances = torch.ones(geometry.heads, 1, device=model.device)
    shared: dict[str, Tensor] = {}
    for attention, names in attentions:
        _, key, value, _ = linears = [model.get_submodule(name) for name in names]
        statistics = Statistics(inputs[key], inputs[value], importance[key], importance[value], distances)
        matrices = Projections(*(linear.weight for linear in linears))
        heads = SharedHeads(Attention(matrices, rows, statistics), frequencies, context=1)
        # All layers' self-attention shares one position bias for each head, so those heads keep their order.
        groups = heads.groups(count, 1, seed if attention is family.cross_attention else None)
        shared |= dict(zip(names, heads.share(groups, rows, Slots.of([[], [], []], frequencies)), strict=True))
    return shared
