"""Write a checkpoint in bounded shards."""

import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from uptrain.checkpoint.card import write_card
from uptrain.checkpoint.experts import as_stored
from uptrain.checkpoint.manifest import MANIFEST, Manifest
from uptrain.checkpoint.reader import Checkpoint
from uptrain.checkpoint.weight_index import WEIGHTS, WEIGHTS_INDEX
from uptrain.errors import UserError
from uptrain.families.host import RawConfig
from uptrain.families.modelling import MODELLING_FILES
from uptrain.runtime.folders import read_json_object

# A shard's computed tensors are all in memory while it is written.
SHARD_BYTES = 512 * 2**20
_LOCAL_PATH = re.compile(r"[/~.]|\w:\\|.*/.*/")


def write_checkpoint(
    folder: Path,
    config: RawConfig,
    tensors: Iterable[tuple[str, Tensor]],
    made_from: Checkpoint,
    manifest: Manifest,
) -> None:
    """Fill `folder`. The config is written as given: transformers would respell keys that servers rely on."""
    for name in made_from.location.needed_files():
        (folder / name).parent.mkdir(exist_ok=True)
        _copy_side_file(made_from.location.folder / name, folder / name)
    if code := MODELLING_FILES.get(config["model_type"]):
        shutil.copyfile(code, folder / code.name)
    (folder / "config.json").write_text(json.dumps(_without_paths(config), indent=2) + "\n")
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    write_card(folder, manifest, config)
    _write_weights(folder, (part for name, tensor in tensors for part in as_stored(name, tensor)))
    made_from.require_unchanged()


def require_finite(name: str, tensor: Tensor) -> None:
    # The extremes show any NaN or infinity, with no second tensor.
    if tensor.numel() and not all(extreme.isfinite() for extreme in tensor.aminmax()):
        raise UserError(f"{name} holds NaN or infinity, so the model's weights are damaged.")


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})
    except SafetensorError as error:  # Its name for a full disk and other I/O errors.
        raise OSError(f"could not write {file}: {error}") from None


def _copy_side_file(file: Path, copy: Path) -> None:
    settings = read_json_object(file) if file.name == "tokenizer_config.json" else {}
    if (kept := _without_paths(settings)) == settings:
        shutil.copyfile(file, copy)
    else:
        copy.write_text(json.dumps(kept, indent=2) + "\n")


def _without_paths(config: RawConfig) -> RawConfig:
    """transformers 4 noted where it had loaded a model or tokenizer from. Nothing reads that back."""
    return {
        key: value
        for key, value in config.items()
        if not (key.endswith(("name_or_path", "_file")) and isinstance(value, str) and _LOCAL_PATH.match(value))
    }


def _write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total_size = 0

    def flush() -> None:
        save_tensors(pending, folder / f"{len(shards)}.shard")
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        require_finite(name, tensor)
        if pending and sum(held.nbytes for held in pending.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        pending[name] = tensor
        total_size += tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = WEIGHTS if len(shards) == 1 else f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        # safetensors makes its files private to their owner, which a server running as another user can't read.
        shutil.copymode(folder / "config.json", (folder / f"{number}.shard").rename(folder / file))
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2) + "\n")
