"""The fit for T5: the closed form for both of the decoder's attentions, then steps on all of them together.

A decoder block is no function of its own input alone, so there is no block pass, and the whole model is in memory.
"""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel

from uptrain.checkpoint.config import context_of, parse_config, skeleton
from uptrain.checkpoint.loading import load_tokenizer
from uptrain.checkpoint.reader import Checkpoint
from uptrain.convert.fit.calibration import calibration_text, windows_of
from uptrain.convert.fit.curvature import Curvature, CurvatureSum, watching, weights_for_steps
from uptrain.convert.fit.descent import Descent, schedule
from uptrain.convert.fit.effort import PLANS
from uptrain.convert.fit.job import Fitted
from uptrain.convert.fit.model_pass import step_size
from uptrain.convert.fit.objective import token_sizes
from uptrain.data.generated import sample
from uptrain.data.spans import Corrupted, SpanCorruption
from uptrain.errors import UserError
from uptrain.runtime.hardware import best_device, free_memory
from uptrain.runtime.progress import progress_bar
from uptrain.settings import ConvertSettings
from uptrain.targets.converter import Converter
from uptrain.targets.solving.attention import Attention, Projections, Statistics
from uptrain.targets.solving.keys import Slots
from uptrain.targets.solving.shared_heads import SharedHeads

# The decoder sees only a fifth as many tokens as a window has.
_WINDOWS_PER_BATCH = 2
_BYTES_PER_PARAMETER = 8


def fit_encoder_decoder(checkpoint: Checkpoint, converter: Converter, settings: ConvertSettings) -> Fitted:
    config = converter.config()
    plan, device, generator = PLANS[settings.effort], best_device(), torch.Generator().manual_seed(settings.seed)
    if _BYTES_PER_PARAMETER * checkpoint.parameters > free_memory(device):
        raise UserError("Fitting holds a T5 whole, and this one does not fit in memory. Use --method mean.")
    steps = plan.block_steps + plan.model_steps
    held_out, batches = _batches(checkpoint, settings, plan.window, plan.held_out, max(plan.analysis, steps))
    fingerprint = hashlib.sha256(b"".join(batch.token_ids.numpy().tobytes() for batch in batches)).hexdigest()
    weights = {name: read().to(device, torch.float32) for name, read in checkpoint.tensors.items()}
    weights |= {head: weights[embedding] for head, embedding in checkpoint.tied.items()}
    source = _assembled(checkpoint.config, weights)

    def stored(matrices: dict[str, Tensor]) -> dict[str, Tensor]:
        return {f"{name}.weight": matrix.detach().to(checkpoint.dtype, copy=True) for name, matrix in matrices.items()}

    def converted(tensors: dict[str, Tensor]) -> PreTrainedModel:
        copies = {name: tensor.to(torch.float32, copy=True) for name, tensor in tensors.items()}
        return _assembled(parse_config(config), weights | copies)

    shared = _closed_form(source, converter, settings.seed, batches[: plan.analysis], generator)
    tensors = {"closed form": stored(shared)}
    target, wanted = converted(tensors["closed form"]), _run(source, held_out, output_hidden_states=True)
    measured = {"closed form": _compared(target, wanted, held_out)}
    divergence = measured["closed form"]["kl"]
    curvatures = _curvatures(target, list(shared), batches[: plan.curvature], generator)
    tensors["model"] = stored(_refined(target, source, curvatures, batches[:steps], divergence, generator))
    measured["model"] = _compared(converted(tensors["model"]), wanted, held_out)
    kept = min(measured, key=lambda stage: measured[stage]["kl"])
    results = {
        "held_out_perplexity": measured[kept]["perplexity"],
        "held_out_kl": {stage: figures["kl"] for stage, figures in measured.items()},
        "kept": kept,
        "layers": [{"error": error} for error in measured[kept]["errors"]],
    }
    return Fitted(config, {name: tensor.cpu for name, tensor in tensors[kept].items()}, results, fingerprint)


def _batches(
    checkpoint: Checkpoint, settings: ConvertSettings, window: int, held_out: int, count: int
) -> tuple[Corrupted, list[Corrupted]]:
    """Equal windows give equal rows, so nothing here is padded."""
    assert settings.calibration
    tokenizer, window = load_tokenizer(checkpoint), min(window, context_of(checkpoint.config))
    corruption, random = SpanCorruption(tokenizer, checkpoint.config), np.random.default_rng(settings.seed)
    texts = calibration_text(settings.calibration, tokenizer, count * _WINDOWS_PER_BATCH * window)
    unseen, windows = (
        [[*row, tokenizer.eos_token_id] for row in windows_of(text, n * _WINDOWS_PER_BATCH, window, random).tolist()]
        for text, n in zip(texts, (held_out, count), strict=True)
    )
    return corruption(unseen), [corruption(windows[n::count]) for n in range(count)]


def _assembled(config: PreTrainedConfig, weights: dict[str, Tensor]) -> PreTrainedModel:
    model = skeleton(config)
    model.load_state_dict(weights, assign=True)
    return model.requires_grad_(False)


def _run(model: PreTrainedModel, batch: Corrupted, **options: Any) -> Any:
    return model(**batch.to(model.device).inputs, use_cache=False, **options)


def _curvatures(
    model: PreTrainedModel, names: list[str], batches: list[Corrupted], generator: torch.Generator
) -> dict[str, Curvature]:
    """Each for one predicted token, though the cross-attention's K and V run on the encoder's."""
    head_dim, sums = model.config.head_dim, {}
    for name in names:
        linear = model.get_submodule(name)
        sums[name] = CurvatureSum(linear, linear.out_features if name.endswith(".o") else head_dim, weights_for_steps)
    named: dict[nn.Module, str] = {model.get_submodule(name): name for name in names}
    for batch in batches:
        with watching(list(named)) as calls:
            logits = _run(model, batch).logits.flatten(0, 1)
        if not logits.isfinite().all():
            raise UserError("The model gives non-finite predictions. Its weights are damaged.")
        labels = sample(logits.detach(), torch.rand(len(logits), generator=generator))
        loss = functional.cross_entropy(logits, labels, reduction="sum")
        for call, gradient in zip(calls, torch.autograd.grad(loss, [call.output for call in calls]), strict=True):
            sums[named[call.module]].add(call.arguments[0], gradient)
    predicted = sum(batch.targets.numel() for batch in batches)
    return {name: each.result(predicted) for name, each in sums.items()}


def _closed_form(
    source: PreTrainedModel,
    converter: Converter,
    seed: int,
    batches: list[Corrupted],
    generator: torch.Generator,
) -> dict[str, Tensor]:
    geometry, family, count = converter.geometry, converter.family, converter.config()["num_key_value_heads"]
    shared: dict[str, Tensor] = {}
    attentions = [
        (attention, [f"{family.blocks}.{layer}.{name}" for name in attention.projections])
        for layer in range(geometry.layers)
        for attention in family.attentions
    ]
    curvatures = _curvatures(source, [name for _, names in attentions for name in names[1:3]], batches, generator)
    rows, frequencies = converter.source_rows(source.device), converter.frequencies.to(source.device)
    for attention, names in attentions:
        matrices = Projections(*(source.get_submodule(name).weight for name in names))
        key, value = curvatures[names[1]], curvatures[names[2]]
        # Nothing rotates, so one distance stands for all.
        distances = key.outputs.new_ones(geometry.heads, 1)
        statistics = Statistics(_with_constant(key), _with_constant(value), key.outputs, value.outputs, distances)
        heads = SharedHeads(Attention(matrices, rows, statistics), frequencies, context=1)
        # All layers' self-attention shares one position bias for each head, so those heads keep their order.
        groups = heads.groups(count, 1, seed if attention is family.cross_attention else None)
        shared |= dict(zip(names, heads.share(groups, rows, Slots.of([[], [], []], frequencies)), strict=True))
    return shared


def _with_constant(curvature: Curvature) -> Tensor:
    moment = functional.pad(curvature.inputs, (0, 1, 0, 1), value=1.0)
    moment[-1, :-1] = moment[:-1, -1] = curvature.input_mean
    return moment


def _refined(
    target: PreTrainedModel,
    source: PreTrainedModel,
    curvatures: dict[str, Curvature],
    batches: list[Corrupted],
    start_divergence: float,
    generator: torch.Generator,
) -> dict[str, Tensor]:
    matrices = {name: target.get_submodule(name).weight.requires_grad_() for name in curvatures}
    descents = [Descent(matrices[name].data, each, generator, torch.detach) for name, each in curvatures.items()]
    size = step_size(start_divergence, len(matrices))
    with progress_bar("Refining the whole model", len(batches), "steps") as bar:
        for batch, share in zip(batches, schedule(len(batches)), strict=True):
            wanted = _run(source, batch)
            logits = _run(target, batch, encoder_outputs=(wanted.encoder_last_hidden_state,)).logits
            upstream = logits.detach().softmax(-1) - wanted.logits.softmax(-1)
            gradients = torch.autograd.grad(logits, list(matrices.values()), upstream)
            for descent, gradient in zip(descents, gradients, strict=True):
                descent.step(gradient, share * size)
            bar.update()
    return matrices


def _compared(target: PreTrainedModel, before: Any, batch: Corrupted) -> dict[str, Any]:
    """`before` is the source's output."""
    after = _run(target, batch, output_hidden_states=True)
    wanted, predicted = (output.logits.flatten(0, 1).log_softmax(-1) for output in (before, after))
    losses = (functional.nll_loss(each, batch.labels.to(each.device)).double() for each in (wanted, predicted))
    states = zip(before.decoder_hidden_states[1:], after.decoder_hidden_states[1:], strict=True)
    return {
        "kl": functional.kl_div(predicted, wanted, reduction="batchmean", log_target=True).item(),
        "perplexity": {when: loss.exp().item() for when, loss in zip(("before", "after"), losses, strict=True)},
        "errors": [((new - old) / token_sizes(old)).norm(dim=-1).mean().item() for old, new in states],
    }
