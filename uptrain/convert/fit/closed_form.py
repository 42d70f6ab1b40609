"""Calibrate once, then have the target solve each layer. Everything is saved as it is finished."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.config import parse_config, skeleton
from uptrain.checkpoint.heads import within
from uptrain.convert.fit.analysis import analyse
from uptrain.convert.fit.blocks import Block
from uptrain.convert.fit.effort import Plan
from uptrain.convert.fit.linear_source import LinearSource, linear_source_divergence
from uptrain.convert.fit.text import FitText, decoder_text
from uptrain.convert.fit.trials import cheapest_layers
from uptrain.convert.fit.workspace import Workspace
from uptrain.families import BLOCKS, family_of
from uptrain.families.host import LazyTensors, RawConfig
from uptrain.runtime.launch import Launch
from uptrain.runtime.progress import progress_bar
from uptrain.settings import SELF, ConvertSettings
from uptrain.targets.converter import Converter, Waves
from uptrain.targets.solving.attention import Attention, Projections, Statistics


@dataclass(frozen=True)
class Solution:
    config: RawConfig
    tensors: LazyTensors
    """Those that replace the source's."""
    results: dict[str, Any]
    text: FitText
    workspace: Workspace
    context: int
    """The longest distance that it allows for."""


def solve_decoder(
    model: BlockwiseModel, converter: Converter, settings: ConvertSettings, plan: Plan, work: Path, launch: Launch
) -> Solution:
    # The blocks' mask has no sliding window, so it is exact only within one.
    context = min(filter(None, [settings.context, converter.context, getattr(model.config, "sliding_window", None)]))
    identity = {"source": model.checkpoint.fingerprint, "plan": vars(plan), "context": context, "seed": settings.seed}
    borrows = launch.processes == 1  # Other machines may have other home folders.
    written = Workspace(work, identity | {"data_is_written": settings.calibration == SELF}, borrows)
    with launch.main_first(written.place("written")):
        text = decoder_text(model, settings.calibration or SELF, plan, context, settings.seed, written)
    is_made_linear = converter.needs_linear_source and LinearSource.differs_from(Block(model, 0))
    identity |= {"text": text.fingerprint}
    workspaces = Workspace(work, identity, borrows), Workspace(work, identity | {"config": converter.config()})
    closed_form = _ClosedForm(model, converter, context, settings.seed, launch, *workspaces, is_made_linear)
    closed_form.calibrate(text)
    waves = closed_form.waves(text)
    closed_form.solve(waves)
    results: dict[str, Any] = {"layers": [workspaces[1].record(f"closed-form-{n}") for n in closed_form.layers]}
    if is_made_linear:
        results["held_out_kl_of_linear_source"] = linear_source_divergence(model, closed_form.linear, text.held_out)
    return Solution(converter.config(waves), closed_form.tensors(), results, text, workspaces[1], context)


@dataclass(frozen=True)
class _ClosedForm:
    """The processes share out the windows of the calibration, and then the layers."""

    model: BlockwiseModel
    converter: Converter
    context: int
    seed: int
    launch: Launch
    calibration: Workspace
    """What serves any shape."""
    workspace: Workspace
    is_made_linear: bool

    @property
    def layers(self) -> range:
        return range(self.converter.geometry.layers)

    def calibrate(self, text: FitText) -> None:
        launch, save = self.launch, self.calibration.save
        last = ["statistics-0", *["linear-0"] * self.is_made_linear]
        if not launch.from_main(all(map(self.calibration.has, last))):
            analyses = analyse(self.model, self.converter, text, self.context, self.seed, launch, self.workspace.folder)
            for layer, statistics, linear in analyses:
                if launch.is_main:
                    if linear:
                        save(f"linear-{layer}", linear._asdict())
                    save(f"statistics-{layer}", statistics._asdict())
        launch.wait_for(*map(self.calibration.place, last))

    def waves(self, text: FitText) -> Waves:
        with self.launch.main_first(self.workspace.folder / "waves"):
            if not self.workspace.has("waves"):
                trials = partial(cheapest_layers, self.model, text.for_trials, self.workspace.folder)
                waves = self.converter.arrange(self._attention, self.context)
                waves += self.converter.choose_layers(self._attention, trials, self.context)
                self.workspace.save("waves", {}, waves)
        return self.workspace.record("waves")

    def solve(self, waves: Waves) -> None:
        checkpoint, config = self.model.checkpoint, parse_config(self.converter.config(waves))
        names = skeleton(config).get_submodule(f"{BLOCKS}.0").state_dict()
        mine = self.layers[self.launch.rank :: self.launch.processes]
        with progress_bar("Solving", len(mine), "layers") as bar:
            for layer in mine:
                if not self.workspace.has(f"closed-form-{layer}"):
                    solved = self.converter.solve(
                        self._attention(layer), self._block(layer), waves, self.context, self.seed
                    )
                    tensors: dict[str, torch.Tensor] = {}
                    for name, matrix in zip(family_of(config.model_type).projections, solved.matrices, strict=True):
                        has_bias = f"{name}.bias" in names
                        parts = {"weight": matrix[:, :-1], "bias": matrix[:, -1]} if has_bias else {"weight": matrix}
                        tensors |= {
                            f"{name}.{kind}": part.to(checkpoint.dtype, copy=True) for kind, part in parts.items()
                        }
                    self.workspace.save(f"closed-form-{layer}", tensors | solved.others, solved.record)
                bar.update()
        self.launch.wait_for(*(self.workspace.folder / f"closed-form-{layer}" for layer in self.layers))

    def tensors(self) -> LazyTensors:
        return {
            f"{BLOCKS}.{layer}.{name}": read
            for layer in self.layers
            for part in (self.converter.carried(self._block(layer)), self.workspace.tensors(f"closed-form-{layer}"))
            for name, read in part.items()
        }

    def linear(self, layer: int) -> Projections | None:
        return Projections(**self._saved(f"linear-{layer}")) if self.is_made_linear else None

    def _block(self, layer: int) -> LazyTensors:
        return within(self.model.checkpoint.tensors, f"{BLOCKS}.{layer}")

    def _attention(self, layer: int) -> Attention:
        matrices = self.linear(layer) or Block(self.model, layer).matrices()
        rows = self.converter.source_rows(self.model.device)
        saved = self._saved(f"statistics-{layer}")
        return Attention(matrices, rows, Statistics(*(saved[name] for name in Statistics._fields)), layer)

    def _saved(self, name: str) -> dict[str, torch.Tensor]:
        return {key: read().to(self.model.device) for key, read in self.calibration.tensors(name).items()}
