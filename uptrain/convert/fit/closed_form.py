"""Calibrate once, then have the target solve each layer. Everything is saved as it is finished."""

from dataclasses import dataclass

import torch

from uptrain.checkpoint.heads import within
from uptrain.convert.fit.analysis import analyse
from uptrain.convert.fit.blocks import Architecture
from uptrain.convert.fit.calibration import Batches
from uptrain.convert.fit.workspace import Workspace
from uptrain.families import BLOCKS
from uptrain.runtime.progress import progress_bar
from uptrain.targets.converter import Converter, Waves
from uptrain.targets.solving.attention import Attention, Projections, Statistics


@dataclass(frozen=True)
class ClosedForm:
    source: Architecture
    converter: Converter
    context: int
    calibration: Workspace
    """What serves any shape."""
    workspace: Workspace

    def calibrate(self, batches: Batches, generator: torch.Generator) -> None:
        source, save = self.source, self.calibration.save
        if self.calibration.has("statistics-0"):
            return
        layers, batches = source.geometry.layers, batches.cut(source.layout.length)
        hidden = self.workspace.scratch((layers + 1, *batches.token_ids.shape, source.config.hidden_size))
        source.embed(batches.token_ids, hidden[0], batches.positions)
        with progress_bar("Calibrating", layers, "layers") as bar:
            for found in analyse(source, self.converter, batches, hidden, self.context, generator):
                if found.linear:
                    save(f"linear-{found.layer}", found.linear._asdict())
                save(f"sensitivity-{found.layer}", {"matrix": found.sensitivity})
                save(f"statistics-{found.layer}", found.statistics._asdict())
                bar.update()

    def waves(self) -> Waves:
        if not self.workspace.has("waves"):
            self.workspace.save("waves", {}, self.converter.arrange(self._attention, self.context))
        return self.workspace.record("waves")

    def solve(self, target: Architecture, seed: int | None) -> None:
        """Without a seed, there is no search for the best groups."""
        checkpoint, layers = self.source.model.checkpoint, self.source.geometry.layers
        with progress_bar("Solving", layers, "layers") as bar:
            for layer in range(layers):
                if not self.workspace.has(f"closed-form-{layer}"):
                    block = within(checkpoint.tensors, f"{BLOCKS}.{layer}")
                    solved = self.converter.solve(self._attention(layer), block, self.waves(), self.context, seed)
                    tensors = target.tensors_of(solved.matrices) | solved.others
                    self.workspace.save(f"closed-form-{layer}", tensors, solved.record)
                bar.update()

    def linear(self, layer: int) -> Projections | None:
        return Projections(**self._saved(f"linear-{layer}")) if self.calibration.has(f"linear-{layer}") else None

    def sensitivity(self, layer: int) -> torch.Tensor:
        return self._saved(f"sensitivity-{layer}")["matrix"]

    def _attention(self, layer: int) -> Attention:
        matrices = self.linear(layer) or self.source.block(layer).matrices()
        rows = self.converter.source_rows(self.source.model.device)
        return Attention(matrices, rows, Statistics(**self._saved(f"statistics-{layer}")))

    def _saved(self, name: str) -> dict[str, torch.Tensor]:
        return {key: read().to(self.source.model.device) for key, read in self.calibration.tensors(name).items()}
