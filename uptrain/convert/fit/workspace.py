"""What a fit keeps on disk: enough to resume at the last finished layer or saved step."""

import hashlib
import json
import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import safe_open
from torch import Tensor

from uptrain.checkpoint.weight_files import read_tensor
from uptrain.checkpoint.writer import save_tensors
from uptrain.families.host import LazyTensors
from uptrain.runtime.folders import staged, user_cache

FORMAT_VERSION = 4


def kept_calibrations() -> Path:
    return user_cache() / "calibrations"


def keep_for_later(work: Path) -> None:
    """Any later fit with the same identities then reads what is saved in `work`."""
    kept_calibrations().mkdir(parents=True, exist_ok=True)
    for folder in work.glob("fit-*/"):
        if any(folder.iterdir()):
            with TemporaryDirectory(dir=kept_calibrations()) as scratch:  # So that it appears whole or not at all.
                moved = shutil.move(folder, scratch)
                shutil.rmtree(kept_calibrations() / folder.name, ignore_errors=True)
                Path(moved).rename(kept_calibrations() / folder.name)


class Workspace:
    def __init__(self, work: Path, identity: dict[str, Any]) -> None:
        """Each identity has its own folder, so other settings neither reuse nor destroy earlier work."""
        key = hashlib.sha256(json.dumps([FORMAT_VERSION, identity], sort_keys=True).encode()).hexdigest()
        self.folder = work / f"fit-{key[:16]}"
        self.folder.mkdir(exist_ok=True)

    def place(self, name: str) -> Path:
        """A sweep may have made it already."""
        kept = kept_calibrations() / self.folder.name / name
        return kept if kept.exists() else self.folder / name

    def has(self, name: str) -> bool:
        return self.place(name).exists()

    def save(self, name: str, tensors: dict[str, Tensor], record: object = None) -> None:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        with staged(self.folder / name, self.folder) as folder:
            save_tensors({key: tensor.cpu() for key, tensor in tensors.items()}, folder / "tensors.safetensors")
            (folder / "record.json").write_text(json.dumps(record))

    def tensors(self, name: str) -> LazyTensors:
        file = self.place(name) / "tensors.safetensors"
        with safe_open(file, framework="pt") as stored:
            return {key: partial(read_tensor, file, key) for key in stored.keys()}  # noqa: SIM118

    def record(self, name: str) -> Any:
        return json.loads((self.place(name) / "record.json").read_text())
