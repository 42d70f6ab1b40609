"""Find a checkpoint's weight files. It needs no torch, since finding a model is part of `plan`."""

from pathlib import Path

from uptrain.errors import UserError
from uptrain.runtime.folders import read_json_object

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = f"{WEIGHTS}.index.json"
PICKLED_WEIGHTS = "pytorch_model.bin"


def weight_files(folder: Path) -> list[Path]:
    for name in (WEIGHTS, PICKLED_WEIGHTS):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return _shards(index)
    raise UserError(f"{folder} has no {WEIGHTS} or {PICKLED_WEIGHTS}, whole or in shards.")


def _shards(index: Path) -> list[Path]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{index} has no weight_map.")
    names = sorted({str(name) for name in weight_map.values()})
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise UserError(f"{index} points outside its folder, at {name}.")
        if not (index.parent / name).is_file():
            raise UserError(f"{index.parent / name} is missing, though the index lists it. Download or copy it again.")
    return [index.parent / name for name in names]
