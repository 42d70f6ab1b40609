"""Order the fit's passes, save each layer as it is finished, and keep only what helps on held-out text."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.config import parse_config
from uptrain.checkpoint.reader import Checkpoint
from uptrain.convert.fit.analysis import analyse
from uptrain.convert.fit.block_pass import refine_block
from uptrain.convert.fit.blocks import Architecture, Block, TensorsOf
from uptrain.convert.fit.calibration import BatchLayout, calibration_batches
from uptrain.convert.fit.closed_form import ClosedForm, HeadLayout
from uptrain.convert.fit.effort import Plan, plan_for
from uptrain.convert.fit.first_block import refine_first_block
from uptrain.convert.fit.grouping import best_groups
from uptrain.convert.fit.model_pass import ModelPass
from uptrain.convert.fit.objective import Objective
from uptrain.convert.fit.predictions import mean_divergence, perplexity
from uptrain.convert.fit.refit import refit_output
from uptrain.convert.fit.sink import repair_sink
from uptrain.convert.fit.workspace import Workspace
from uptrain.convert.heads import neighbours, regrouped_by_head
from uptrain.errors import UserError
from uptrain.families import BLOCKS, Family
from uptrain.families.host import LazyTensors, RawConfig
from uptrain.folders import require_disk_space
from uptrain.hardware import best_device
from uptrain.progress import log, progress_bar
from uptrain.settings import SELF, ConvertSettings

_STAGES = ("closed-form", "blocks", "model")
# The few held-out windows seldom start with a lost token, so they show the repair's cost but not its gain.
_MOST_KL_AFTER_SINK_REPAIR = 1.05


def fit(
    checkpoint: Checkpoint, family: Family, config: RawConfig, settings: ConvertSettings, work: Path
) -> tuple[LazyTensors, dict[str, Any], str]:
    """The fitted attention tensors, what was measured on the way, and the calibration text's fingerprint."""
    model = BlockwiseModel(checkpoint, best_device())
    plan = plan_for(settings.effort, checkpoint.parameters, model.device.type)
    layout = BatchLayout.of(plan, model)
    source = Architecture(model, family, checkpoint.config, layout)
    target = Architecture(model, family, parse_config(config), layout)
    require_disk_space(work, checkpoint.size + _working_bytes(target, plan))

    identity = {"source": checkpoint.fingerprint, "config": config, "plan": asdict(plan), "seed": settings.seed}
    data = settings.calibration or SELF
    token_ids = calibration_batches(model, data, plan, layout, settings.seed, Workspace(work, identity))
    fingerprint = hashlib.sha256(token_ids.numpy().tobytes()).hexdigest()
    workspace = Workspace(work, identity | {"text": fingerprint})
    tensors, results = _Fit(source, target, plan, settings.seed, token_ids, workspace).run()
    return tensors, results, fingerprint


def _working_bytes(target: Architecture, plan: Plan) -> int:
    """An upper estimate: hidden states, and each layer's saved attention, sensitivity and optimiser state."""
    width, geometry = target.config.hidden_size, target.geometry
    states = 2 * target.layout.window * width * max(3 * plan.batches, geometry.layers * plan.analysis)
    attention = 2 * width * geometry.head_dim * (geometry.heads + geometry.kv_heads)
    products = target.layout.length * (2 * target.config.intermediate_size + width)
    return 4 * (
        states + geometry.layers * (width**2 + (5 * attention + products if plan.model_steps else 2 * attention))
    )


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
    source: Architecture
    target: Architecture
    plan: Plan
    seed: int
    token_ids: Tensor
    """[batches, tokens], with the held-out batches first."""
    workspace: Workspace

    def run(self) -> tuple[LazyTensors, dict[str, Any]]:
        model, held_out, window = self.source.model, self.plan.held_out, self.source.layout.window
        if not self.workspace.has("closed-form-0"):
            self._solve_closed_forms()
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
            perplexity(model, hidden[:held_out, :window], self.token_ids[:held_out, :window])
            for hidden in (original, final)
        )
        results = {
            "held_out_perplexity": {"before": before, "after": after},
            "held_out_kl": divergences,
            "kept": kept,
            "lost_first_tokens": lost,
            "layers": [self.workspace.record(f"blocks-{layer}") for layer in self._layers],
        }
        tensors = {f"{BLOCKS}.{layer}.{name}": read for layer in self._layers for name, read in finished(layer).items()}
        return tensors, results

    def _solve_closed_forms(self) -> None:
        before, after = self.source.geometry, self.target.geometry
        widen = after.head_dim // before.head_dim
        family, stored = self.source.family, self.source.model.checkpoint.tensors
        clipped = bool(getattr(self.source.config, "clip_qkv", None))
        mixable = not (clipped or family.normalises_keys(stored)), not clipped
        layout = HeadLayout(
            before.head_dim, self.source.rotary.inv_freq.to(self.source.model.device), family.interleaved_rope, *mixable
        )
        sample = self.token_ids[self.plan.held_out :][: self.plan.analysis, : self.source.layout.length]
        hidden = self.workspace.scratch((before.layers + 1, *sample.shape, self.source.config.hidden_size))
        self.source.embed(sample, hidden[0])
        with progress_bar("Sharing heads", before.layers, "layers") as bar:
            for found in analyse(self.source, hidden, self.plan.protect_copying, self._generator(0)):
                context = self.source.config.max_position_embeddings
                closed_form = ClosedForm(found.block.matrices(), layout, found.keys, found.values, context)
                groups = neighbours(before.kv_heads, after.kv_heads)
                if self.plan.regroup:
                    groups = best_groups(closed_form.subspaces, after.kv_heads, widen, np.random.default_rng(self.seed))
                shared = closed_form.share(groups, widen, self.source.score_scale / self.target.score_scale)
                others = regrouped_by_head(stored, f"{BLOCKS}.{found.layer}", family, before, groups)
                tensors = self.target.tensors_of(shared) | others
                self.workspace.save(f"sensitivity-{found.layer}", {"matrix": found.sensitivity})
                self.workspace.save(f"closed-form-{found.layer}", tensors, groups)
                bar.update()

    def _refine_blocks(self) -> tuple[Tensor, Tensor]:
        """Returns the original and the converted model's last hidden states."""
        original = self._embedded(len(self.token_ids))
        converted = self._embedded(self.plan.held_out + self.plan.block_batches)
        with progress_bar("Refining blocks", len(self._layers), "layers") as bar:
            for layer in self._layers:
                if self.workspace.has(f"blocks-{layer}"):
                    log.info("Layer %d was fitted by an earlier run.", layer)
                    self.source.block(layer).advance(original)
                else:
                    self._refine_block(layer, converted, original)
                self._saved("blocks", layer).advance(converted)
                bar.update()
        return original, converted

    def _refine_block(self, layer: int, inputs: Tensor, targets: Tensor) -> None:
        """`targets` arrive as the original block's inputs, and are advanced to its outputs."""
        plan, held_out, length = self.plan, self.plan.held_out, self.source.layout.length
        original, block = self.source.block(layer), self._saved("closed-form", layer)
        attended = self.workspace.scratch(targets[: max(1, plan.refit)].shape)[: plan.refit]
        for batch, stored in zip(targets[held_out:], attended, strict=False):
            stored.copy_(original.attend(batch)[1])
        original.advance(targets)
        sensitivity = self.workspace.tensors(f"sensitivity-{layer}")["matrix"]().to(self.source.model.device)
        objective = Objective(sensitivity, self.source.mlp_dtype)
        best = _Best(block, partial(objective.error_of, inputs=inputs[:held_out], targets=targets[:held_out]))
        if not np.isfinite(best.error):
            raise UserError(f"Layer {layer} overflows once its heads are shared. Convert a float32 copy of the model.")
        inputs, targets = inputs[held_out:], targets[held_out:]
        if plan.refit:
            best.consider("refitted", refit_output(block, inputs[: plan.refit], attended))
        generator = self._generator(1, layer)
        if layer == 0 and plan.first_block_steps:
            windows = self.token_ids[held_out:, : self.source.layout.window]
            matrices = refine_first_block(block, original, objective, windows, plan, self.workspace, generator)
            best.consider("refined", matrices)
        elif plan.block_steps:
            batches = inputs[:, :length], targets[:, :length]
            matrices = refine_block(block, original, objective, *batches, plan.block_steps, plan.curvature, generator)
            best.consider("refined", matrices)
        groups = self.workspace.record(f"closed-form-{layer}")
        record = {"error": best.error, "kept": best.step, "errors": best.errors, "groups": groups}
        self.workspace.save(f"blocks-{layer}", best.tensors, record)
        log.info("Layer %d: held-out error %s", layer, ", ".join(f"{e:.3f} {step}" for step, e in best.errors.items()))

    def _refine_model(self, targets: Tensor, start_divergence: float) -> Tensor:
        """Returns the held-out batches' last hidden states."""
        held_out = self.plan.held_out
        if not self.workspace.has(f"model-{self._layers[-1]}"):
            fresh = held_out + self.plan.block_batches  # Text that the blocks were fitted to has little left to teach.
            model_pass = ModelPass(self.target, partial(self._saved, "blocks"), self.workspace)
            length = self.source.layout.length
            batches = self.token_ids[fresh:, :length], targets[fresh:, :length]
            model_pass.refine(*batches, start_divergence, self.plan, self._generator(2))
            for layer in model_pass.trained:
                self.workspace.save(f"model-{layer}", self.target.tensors_of(model_pass.matrices(layer)))
        return self._held_out_states(partial(self._tensors, "model"))

    def _with_sink_repaired(
        self, stage: str, states: Tensor, targets: Tensor, divergence: float
    ) -> tuple[TensorsOf, Tensor, dict[str, int]]:
        """Each layer's tensors, the held-out batches' last hidden states, and how many first tokens are lost."""
        tensors_of: TensorsOf = partial(self._tensors, stage)
        sample = self.token_ids[self.plan.held_out :][: self.plan.analysis]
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

    @property
    def _layers(self) -> range:
        return range(self.source.geometry.layers)

    def _tensors(self, stage: str, layer: int) -> LazyTensors:
        """Each stage saves only what it changes."""
        saved = filter(self.workspace.has, (f"{each}-{layer}" for each in _STAGES[: _STAGES.index(stage) + 1]))
        return {name: read for each in saved for name, read in self.workspace.tensors(each).items()}

    def _saved(self, stage: str, layer: int) -> Block:
        return self.target.block(layer, self._tensors(stage, layer))

    def _embedded(self, batches: int) -> Tensor:
        token_ids = self.token_ids[:batches]
        return self.source.embed(token_ids, self.workspace.scratch((*token_ids.shape, self.source.config.hidden_size)))

    def _generator(self, *purpose: int) -> torch.Generator:
        """Each part has its own stream, so that a resumed run draws the same numbers."""
        return torch.Generator().manual_seed(int(np.random.default_rng([self.seed, *purpose]).integers(2**32)))
