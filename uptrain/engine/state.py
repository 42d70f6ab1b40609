"""Save and restore a run in its work folder."""

import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as distributed_checkpoint
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from uptrain.errors import UserError, one_line
from uptrain.runtime.folders import differences, read_json_object, write_atomically
from uptrain.runtime.launch import Launch
from uptrain.runtime.progress import log

FORMAT_VERSION = 2
_SAVES_KEPT = 2


def claim_work_folder(work: Path, identity: dict[str, Any], upgraded: Callable[[str], str] = str) -> None:
    """Record whose work this is. Saved steps of a different run are neither resumed nor thrown away.

    Version 1 differs only in what it calls models and data, which `upgraded` rewrites in the record's text.
    """
    record = work / "run.json"
    identity = {"format_version": FORMAT_VERSION, **identity}
    recorded = read_json_object(record) if record.exists() else identity
    if recorded.get("format_version") == 1:
        recorded = json.loads(upgraded(json.dumps(recorded))) | {"format_version": FORMAT_VERSION}
    if changed := differences(recorded, identity):
        if _saves(work):
            raise UserError(
                f"{work} holds an unfinished run with other settings or data ({'; '.join(changed)}). "
                "Restore those to resume, or choose another --out, or remove that folder."
            )
        for earlier_run in ("corpus", "corpus-new", "corpus-damaged", "seen", "wandb"):
            shutil.rmtree(work / earlier_run, ignore_errors=True)
    write_atomically(record, json.dumps(identity))


def saves_still_to_fit(work: Path) -> int:
    """The oldest is removed only once the newest is whole. One that a crash cut short makes way for the next."""
    return max(0, _SAVES_KEPT + 1 - len(_saves(work)) - (work / "saving").exists())


class Saves:
    """Each process writes its own shards. The step alone fixes the data and the learning rate."""

    def __init__(self, work: Path, launch: Launch) -> None:
        self.work, self.launch = work, launch
        warnings.filterwarnings("ignore", message="torch.distributed is disabled")

    def save(self, step: int, tensors: dict[str, Tensor]) -> None:
        staging = self.work / "saving"
        if self.launch.is_main:
            shutil.rmtree(staging, ignore_errors=True)
        self.launch.wait_for_all()
        try:
            distributed_checkpoint.save(tensors, checkpoint_id=staging)
        except CheckpointException as error:
            if self.launch.is_main:
                shutil.rmtree(staging, ignore_errors=True)
            raise UserError(
                f"Step {step} could not be saved in {self.work}; is the disk full? Earlier saves are intact, and "
                f"the same command resumes from them. ({one_line(next(iter(error.failures.values()))[0])})"
            ) from None
        for file in self._my_files(staging):
            with file.with_name(f"{file.name}.sha256").open("w") as stream:
                stream.write(_digest(file))
                stream.flush()
                os.fsync(stream.fileno())
        self.launch.wait_for_all()
        if self.launch.is_main:
            staging.rename(self.work / f"step-{step}")
            for old in _saves(self.work)[_SAVES_KEPT:]:
                shutil.rmtree(self.work / f"step-{old}")

    def oldest(self) -> int:
        return _saves(self.work)[-1]

    def restore(self, tensors_of: Callable[[int], dict[str, Tensor]]) -> int:
        """Load the newest sound save into the tensors of its step, and return its step: 0 if nothing was saved."""
        steps = _saves(self.work)
        for position, step in enumerate(steps):
            if not self._load(self.work / f"step-{step}", tensors_of(step)):
                log.warning("The save of step %d is damaged.", step)
                continue
            for damaged in steps[:position] if self.launch.is_main else []:
                shutil.rmtree(self.work / f"damaged-{damaged}", ignore_errors=True)
                (self.work / f"step-{damaged}").rename(self.work / f"damaged-{damaged}")
            log.info("Resuming from step %d.", step)
            return step
        if steps:
            raise UserError(f"Every save in {self.work} is damaged. Remove that folder to start again.")
        return 0

    def _load(self, folder: Path, tensors: dict[str, Tensor]) -> bool:
        # The loader notices a short file, but would take wrong bytes for weights.
        if self.launch.anywhere(not all(map(_is_intact, self._my_files(folder)))):
            return False
        try:
            distributed_checkpoint.load(tensors, checkpoint_id=folder)
        except CheckpointException:
            return False
        return True

    def _my_files(self, folder: Path) -> list[Path]:
        files = [folder / ".metadata", *sorted(folder.glob("*.distcp"))]
        return files[self.launch.rank :: self.launch.processes]


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _is_intact(file: Path) -> bool:
    try:
        return file.with_name(f"{file.name}.sha256").read_bytes() == _digest(file).encode()
    except FileNotFoundError:
        return False


def _saves(work: Path) -> list[int]:
    """Newest first."""
    return sorted((int(folder.name.removeprefix("step-")) for folder in work.glob("step-*")), reverse=True)
