"""Save and restore a run in its work folder."""

import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as distributed_checkpoint
from accelerate import Accelerator
from torch import nn
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.optim import Optimizer

from uptrain.errors import UserError, one_line
from uptrain.folders import differences, write_atomically
from uptrain.progress import log

FORMAT_VERSION = 1
_SAVES_KEPT = 2


def claim_work_folder(work: Path, identity: dict[str, Any]) -> None:
    """Record whose work this is. Saved steps of a different run are neither resumed nor thrown away."""
    record = work / "run.json"
    identity = {"format_version": FORMAT_VERSION, **identity}
    if record.exists() and (changed := differences(json.loads(record.read_text()), identity)):
        if _saves(work):
            raise UserError(
                f"{work} holds an unfinished run with other settings or data ({'; '.join(changed)}). "
                "Restore those to resume, or choose another --out, or remove that folder."
            )
        shutil.rmtree(work / "corpus", ignore_errors=True)
    write_atomically(record, json.dumps(identity))


class SavedState:
    """The trained weights and the optimiser's moments. The step alone fixes the data and the learning rate."""

    def __init__(self, work: Path, model: nn.Module, optimizer: Optimizer, accelerator: Accelerator) -> None:
        self.work, self.model, self.optimizer, self.accelerator = work, model, optimizer, accelerator
        warnings.filterwarnings("ignore", message="torch.distributed is disabled")

    def save(self, step: int) -> None:
        staging = self.work / "saving"
        if self.accelerator.is_main_process:
            shutil.rmtree(staging, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        try:
            distributed_checkpoint.save(self._state(), checkpoint_id=staging)
        except CheckpointException as error:
            raise UserError(
                f"Step {step} could not be saved in {self.work}; is the disk full? Earlier saves are intact, and "
                f"the same command resumes from them. ({one_line(next(iter(error.failures.values()))[0])})"
            ) from None
        if self.accelerator.is_main_process:
            shutil.rmtree(self.work / f"step-{step}", ignore_errors=True)  # A damaged save of the same step.
            staging.rename(self.work / f"step-{step}")
            for old in [number for number in _saves(self.work) if number <= step][_SAVES_KEPT:]:
                shutil.rmtree(self.work / f"step-{old}")

    def restore(self) -> int:
        """Load the newest save that can be read, and return its step: 0 if nothing was saved."""
        steps = _saves(self.work)
        for step in steps:
            state = self._state()
            try:
                distributed_checkpoint.load(state, checkpoint_id=self.work / f"step-{step}")
            except CheckpointException:
                log.warning("The save of step %d is damaged.", step)
                continue
            set_optimizer_state_dict(self.model, self.optimizer, state["optimizer"])
            log.info("Resuming from step %d.", step)
            return step
        if steps:
            raise UserError(f"Every save in {self.work} is damaged. Remove that folder to start again.")
        return 0

    def _state(self) -> dict[str, Any]:
        weights = {name: weight.detach() for name, weight in self.model.named_parameters() if weight.requires_grad}
        return {"weights": weights, "optimizer": get_optimizer_state_dict(self.model, self.optimizer)}


def _saves(work: Path) -> list[int]:
    """Newest first."""
    return sorted((int(folder.name.removeprefix("step-")) for folder in work.glob("step-*")), reverse=True)
