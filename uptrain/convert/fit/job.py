"""Order the fit's passes, save each layer as it is finished, and keep only what helps on held-out text."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.config import parse_config
from uptrain.checkpoint.heads import within
from uptrain.checkpoint.reader import Checkpoint
from uptrain.convert.fit.block_pass import refine_block
from uptrain.convert.fit.blocks import Architecture, Block, TensorsOf
from uptrain.convert.fit.calibration import Batches, BatchLayout, calibration_batches
from uptrain.convert.fit.closed_form import ClosedForm
from uptrain.convert.fit.effort import Plan, plan_for
from uptrain.convert.fit.first_block import refine_first_block
from uptrain.convert.fit.linear_source import made_linear
from uptrain.convert.fit.model_pass import ModelPass
from uptrain.convert.fit.objective import Objective
from uptrain.convert.fit.predictions import mean_divergence, perplexity
from uptrain.convert.fit.refit import refit_output
from uptrain.convert.fit.sink import repair_sink
from uptrain.convert.fit.workspace import Workspace
from uptrain.errors import UserError
from uptrain.families import BLOCKS, family_of
from uptrain.families.host import LazyTensors, RawConfig
from uptrain.runtime.folders import require_disk_space
from uptrain.runtime.hardware import best_device
from uptrain.runtime.progress import log, progress_bar
from uptrain.settings import SELF, ConvertSettings
from uptrain.targets.converter import Converter

_STAGES = ("closed-form", "blocks", "model")
# The few held-out windows seldom start with a lost token, so they show the repair's cost but not its gain.
_MOST_KL_AFTER_SINK_REPAIR = 1.05
_SINK_BATCHES = 9


class Fitted(NamedTuple):
    config: RawConfig
    tensors: LazyTensors
    """Those that replace the source's."""
    results: dict[str, Any]
    data_fingerprint: str


def fit(checkpoint: Checkpoint, converter: Converter, settings: ConvertSettings, work: Path) -> Fitted:
    model = BlockwiseModel(checkpoint, best_device())
    plan = plan_for(settings.effort, checkpoint.parameters, model.device.type)
    plan = plan if converter.refines else plan.without_steps()
    # The blocks' mask has no sliding window, so it is exact only within one.
    context = min(filter(None, [settings.context, converter.context, getattr(model.config, "sliding_window", None)]))
    layout = BatchLayout.of(plan, context)
    source = Architecture(model, converter.family, checkpoint.config, layout)

    def architecture(config: RawConfig) -> Architecture:
        return Architecture(model, family_of(config["model_type"]), parse_config(config), layout)

    require_disk_space(work, checkpoint.size + _working_bytes(architecture(converter.fitted_config()), plan))
    identity = {"source": checkpoint.fingerprint, "linear": converter.needs_linear_source, "plan": asdict(plan)}
    identity |= {"context": context, "seed": settings.seed, "data_is_written": settings.calibration == SELF}
    data = settings.calibration or SELF
    batches = calibration_batches(model, data, plan, layout, context, settings.seed, Workspace(work, identity))
    fingerprint = hashlib.sha256(batches.token_ids.numpy().tobytes()).hexdigest()
    identity |= {"text": fingerprint}
    workspaces = Workspace(work, identity), Workspace(work, identity | {"config": converter.config()})
    closed_form = ClosedForm(source, converter, context, *workspaces)
    closed_form.calibrate(batches[plan.held_out :][: plan.analysis], _generator(settings.seed, 0))
    waves = closed_form.waves()
    target = architecture(converter.fitted_config(waves))
    closed_form.solve(target, settings.seed if plan.regroup else None)
    # Later passes need no more text than they take steps on.
    used = batches[: plan.held_out + max(_SINK_BATCHES, plan.block_batches + plan.model_steps)]
    tensors, results = _Fit(closed_form, source, target, plan, settings.seed, used, closed_form.workspace).run()
    return Fitted(converter.config(waves), tensors, results, fingerprint)


def _working_bytes(target: Architecture, plan: Plan) -> int:
    """An upper estimate: hidden states, and each layer's saved attention, statistics and optimiser state."""
    width, geometry = target.config.hidden_size, target.geometry
    states = target.layout.length * width * max(4 * plan.batches, (geometry.layers + 2) * plan.analysis)
    attention = 2 * width * geometry.head_dim * (geometry.heads + geometry.kv_heads)
    products = target.layout.length * (2 * target.config.intermediate_size + width)
    return 4 * (
        states + geometry.layers * (3 * width**2 + (5 * attention + products if plan.model_steps else attention))
    )


def _generator(seed: int, *purpose: int) -> torch.Generator:
    """Each part has its own stream, so that a resumed run draws the same numbers."""
    return torch.Generator().manual_seed(int(np.random.default_rng([seed, *purpose]).integers(2**32)))


class _Best:
    """Leaves a block with whichever matrices have given it the least held-out error, as they will be stored."""

    def __init__(self, block: Block, error_of: Callable[[Block], float]) -> None:
        self._block, self._error_of = block, error_of
        self.step, self.tensors = "closed form", block.architecture.tensors_of(block.matrices())
        self.errors = {self.step: error_of(block)}

    @property
    def error(self) -> float:
        return self.errors[self.step]

    def consider(self, step: str, matrices: Iterable[Tensor]) -> None:
        tensors = self._block.architecture.tensors_of(matrices)
        self._block.module.load_state_dict(tensors, strict=False)
        self.errors[step] = self._error_of(self._block)
        if self.errors[step] < self.error:
            self.step, self.tensors = step, tensors
        self._block.module.load_state_dict(self.tensors, strict=False)


@dataclass(frozen=True)
class _Fit:
    closed_form: ClosedForm
    source: Architecture
    target: Architecture
    plan: Plan
    seed: int
    batches: Batches
    """With the held-out ones first."""
    workspace: Workspace

    def run(self) -> tuple[LazyTensors, dict[str, Any]]:
        model, held_out, window = self.source.model, self.plan.held_out, self.source.layout.window
        original, converted = self._refine_blocks()
        kept, final = "blocks", converted[:held_out]
        divergences = {kept: mean_divergence(model, final, original[:held_out])}
        if self.plan.model_steps and len(self._layers) > 1:
            refined = self._refine_model(original, divergences[kept])
            divergences["model"] = mean_divergence(model, refined, original[:held_out])
            log.info("Held-out KL: %.3f block by block, %.3f after refining the whole model.", *divergences.values())
            if divergences["model"] < divergences[kept]:
                kept, final = "model", refined
        finished, final, lost = self._with_sink_repaired(kept, final, original[:held_out], divergences[kept])
        before, after = (
            perplexity(model, hidden[:held_out, :window], self.batches.token_ids[:held_out, :window])
            for hidden in (original, final)
        )
        results: dict[str, Any] = {
            "held_out_perplexity": {"before": before, "after": after},
            "held_out_kl": divergences,
            "kept": kept,
            "lost_first_tokens": lost,
            "layers": [self.workspace.record(f"blocks-{layer}") for layer in self._layers],
        }
        if self.closed_form.linear(0):
            results["held_out_kl_of_linear_source"] = mean_divergence(model, self._linear_states(), original[:held_out])
        tensors = {f"{BLOCKS}.{layer}.{name}": read for layer in self._layers for name, read in finished(layer).items()}
        return tensors, results

    def _refine_blocks(self) -> tuple[Tensor, Tensor]:
        """Returns the original and the converted model's last hidden states."""
        original = self._embedded(self.plan.held_out + self.plan.block_batches + self.plan.model_steps)
        converted = self._embedded(self.plan.held_out + self.plan.block_batches)
        with progress_bar(
            "Refining blocks" if self.plan.block_batches else "Checking", len(self._layers), "layers"
        ) as bar:
            for layer in self._layers:
                if self.workspace.has(f"blocks-{layer}"):
                    log.info("Layer %d was fitted by an earlier run.", layer)
                    self.source.block(layer).advance(original, self.batches.positions)
                else:
                    self._refine_block(layer, converted, original)
                self._saved("blocks", layer).advance(converted, self.batches.positions)
                bar.update()
        return original, converted

    def _refine_block(self, layer: int, inputs: Tensor, targets: Tensor) -> None:
        """`targets` arrive as the original block's inputs, and are advanced to its outputs."""
        plan, held_out, length = self.plan, self.plan.held_out, self.source.layout.length
        original, block = self.source.block(layer), self._saved("closed-form", layer)
        attended = self.workspace.scratch(targets[: max(1, plan.refit)].shape)[: plan.refit]
        positions = self.batches.positions[held_out:]
        for batch, places, stored in zip(targets[held_out:], positions, attended, strict=False):
            stored.copy_(original.attend(batch, places)[1])
        original.advance(targets, self.batches.positions)
        objective = Objective(self.closed_form.sensitivity(layer), self.source.mlp_dtype)
        best = _Best(block, partial(objective.error_of, inputs=inputs[:held_out], targets=targets[:held_out]))
        if not np.isfinite(best.error):
            raise UserError(f"Layer {layer} overflows once its heads are shared. Convert a float32 copy of the model.")
        inputs, targets = inputs[held_out:], targets[held_out:]
        if plan.refit:
            best.consider("refitted", refit_output(block, inputs[: plan.refit], attended, positions[: plan.refit]))
        generator = _generator(self.seed, 1, layer)
        if layer == 0 and plan.first_block_steps:
            windows = self.batches.token_ids[held_out:, : self.source.layout.window]
            matrices = refine_first_block(block, original, objective, windows, plan, self.workspace, generator)
            best.consider("refined", matrices)
        elif plan.block_steps:
            batches = inputs[:, :length], targets[:, :length], positions
            matrices = refine_block(block, original, objective, *batches, plan.block_steps, plan.curvature, generator)
            best.consider("refined", matrices)
        record = {"error": best.error, "kept": best.step, "errors": best.errors}
        record |= self.workspace.record(f"closed-form-{layer}")
        self.workspace.save(f"blocks-{layer}", best.tensors, record)
        log.info("Layer %d: held-out error %s", layer, ", ".join(f"{e:.3f} {step}" for step, e in best.errors.items()))

    def _refine_model(self, targets: Tensor, start_divergence: float) -> Tensor:
        """Returns the held-out batches' last hidden states."""
        held_out = self.plan.held_out
        if not self.workspace.has(f"model-{self._layers[-1]}"):
            fresh = held_out + self.plan.block_batches  # Text that the blocks were fitted to has little left to teach.
            model_pass = ModelPass(self.target, partial(self._saved, "blocks"), self.workspace)
            length = self.source.layout.length
            batches = self.batches[fresh:, :length], targets[fresh:, :length]
            model_pass.refine(*batches, start_divergence, self.plan, _generator(self.seed, 2))
            for layer in model_pass.trained:
                self.workspace.save(f"model-{layer}", self.target.tensors_of(model_pass.matrices(layer)))
        return self._held_out_states(partial(self._tensors, "model"))

    def _with_sink_repaired(
        self, stage: str, states: Tensor, targets: Tensor, divergence: float
    ) -> tuple[TensorsOf, Tensor, dict[str, int]]:
        """Each layer's tensors, the held-out batches' last hidden states, and how many first tokens are lost."""
        tensors_of: TensorsOf = partial(self._tensors, stage)
        sample = self.batches.token_ids[self.plan.held_out :][:_SINK_BATCHES]
        repair = repair_sink(self.source, self.target, tensors_of, sample, self.plan.first_tokens)
        lost = dict.fromkeys(("before", "after"), repair.lost_before)
        if repair.tensors_of:
            new_states = self._held_out_states(repair.tensors_of)
            if mean_divergence(self.source.model, new_states, targets) < _MOST_KL_AFTER_SINK_REPAIR * divergence:
                tensors_of, states, lost["after"] = repair.tensors_of, new_states, repair.lost_after
        if lost["after"]:
            log.warning(
                "%d first tokens don't become the attention sink, which harms the text after them.", lost["after"]
            )
        return tensors_of, states, lost

    def _held_out_states(self, tensors_of: TensorsOf) -> Tensor:
        hidden = self._embedded(self.plan.held_out)
        for layer in self._layers:
            self.target.block(layer, tensors_of(layer)).advance(hidden)
        return hidden

    def _linear_states(self) -> Tensor:
        """The held-out batches' last, in the source with stand-ins for its biases and head norms."""
        hidden = self._embedded(self.plan.held_out)
        for layer in self._layers:
            matrices = self.closed_form.linear(layer)
            assert matrices
            made_linear(self.source.block(layer), matrices).advance(hidden)
        return hidden

    @property
    def _layers(self) -> range:
        return range(self.source.geometry.layers)

    def _tensors(self, stage: str, layer: int) -> LazyTensors:
        """Each stage saves only what it changes."""
        saved = filter(self.workspace.has, (f"{each}-{layer}" for each in _STAGES[: _STAGES.index(stage) + 1]))
        carried = self.closed_form.converter.carried(within(self.source.model.checkpoint.tensors, f"{BLOCKS}.{layer}"))
        return carried | {name: read for each in saved for name, read in self.workspace.tensors(each).items()}

    def _saved(self, stage: str, layer: int) -> Block:
        return self.target.block(layer, self._tensors(stage, layer))

    def _embedded(self, count: int) -> Tensor:
        batches = self.batches[:count]
        hidden = self.workspace.scratch((*batches.token_ids.shape, self.source.config.hidden_size))
        return self.source.embed(batches.token_ids, hidden, batches.positions)
