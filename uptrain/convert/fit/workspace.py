"""What a fit keeps on disk: activations too large for memory, and enough to resume at the last finished layer."""

import hashlib
import json
import math
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from uptrain.checkpoint.weight_files import read_tensor
from uptrain.checkpoint.writer import save_tensors
from uptrain.families.host import LazyTensors
from uptrain.runtime.folders import staged

FORMAT_VERSION = 2


class Workspace:
    def __init__(self, work: Path, identity: dict[str, Any]) -> None:
        """Each identity has its own folder, so other settings neither reuse nor destroy earlier work."""
        key = hashlib.sha256(json.dumps([FORMAT_VERSION, identity], sort_keys=True).encode()).hexdigest()
        self.folder = work / f"fit-{key[:16]}"
        self.folder.mkdir(exist_ok=True)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def save(self, name: str, tensors: dict[str, Tensor], record: object = None) -> None:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        with staged(self.folder / name, self.folder) as folder:
            save_tensors({key: tensor.cpu() for key, tensor in tensors.items()}, folder / "tensors.safetensors")
            (folder / "record.json").write_text(json.dumps(record))

    def tensors(self, name: str) -> LazyTensors:
        file = self.folder / name / "tensors.safetensors"
        with safe_open(file, framework="pt") as stored:
            return {key: partial(read_tensor, file, key) for key in stored.keys()}  # noqa: SIM118

    def record(self, name: str) -> Any:
        return json.loads((self.folder / name / "record.json").read_text())

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """Zeros that live in a file, and so in as much or as little memory as the system has free."""
        # The mapping outlives the file's name, and its space is freed with the tensor, even after a crash.
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            return torch.from_file(file.name, shared=True, size=math.prod(shape), dtype=dtype).view(shape)
