"""Open a checkpoint without loading it, and check that it is whole and agrees with its config."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from uptrain.checkpoint.config import parse_config, skeleton
from uptrain.checkpoint.experts import stacked, stored_parts
from uptrain.checkpoint.location import Location
from uptrain.checkpoint.weight_files import stored_tensors
from uptrain.checkpoint.weight_index import weight_files
from uptrain.errors import UserError
from uptrain.families import HOSTS, Family, family_of
from uptrain.families.host import LazyTensors, RawConfig
from uptrain.runtime.digests import WatchedFile
from uptrain.runtime.folders import read_json_object

# Older versions of transformers saved these; today's rebuild them from the config.
_STALE_BUFFER = re.compile(
    r".*\.(rotary_emb\.inv_freq|(attention|attn)\.(masked_)?bias|attn\.embed_positions"
    r"|EncDecAttention\.relative_attention_bias\.weight)"
)
_OLD_NAMES = {"embed_out.weight": "lm_head.weight"}


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    raw_config: RawConfig
    tensors: LazyTensors
    files: list[Path]
    watched: tuple[WatchedFile, ...] = ()
    """The weights and the working files, as they were when it was opened."""

    @cached_property
    def config(self) -> PreTrainedConfig:
        return parse_config(self.raw_config)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype of the weight matrices. Norms and biases are sometimes stored wider."""
        return next(tensor for read in self.tensors.values() if (tensor := read()).dim() == 2).dtype

    @cached_property
    def tied(self) -> dict[str, str]:
        """Each weight that is another's. As in transformers, one that is stored with other values is not."""
        stored = self.tensors
        return {
            head: embedding
            for head, embedding in skeleton(self.config).get_expanded_tied_weights_keys(all_submodels=True).items()
            if head not in stored or torch.equal(stored[head](), stored[embedding]())
        }

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def parameters(self) -> int:
        """Roughly, from the size of the files."""
        return self.size // self.dtype.itemsize

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the config, the tokenizer or any weight, but not with the folder or what else lies in it."""
        return self.location.revision or self._digest_of(self.watched)

    @cached_property
    def former_fingerprint(self) -> str:
        """What formats of version 1 knew it by, which counted any side file."""
        files = [*self.files, *(self.location.folder / name for name in self.location.side_files())]
        return self.location.revision or self._digest_of(map(WatchedFile, files))

    def require_unchanged(self) -> None:
        for file in self.watched:
            file.require_unchanged()

    def _digest_of(self, files: Iterable[WatchedFile]) -> str:
        with ThreadPoolExecutor() as pool:
            digests = pool.map(WatchedFile.digest, (file for file in files if file.path.suffix != ".md"))
        return hashlib.sha256(json.dumps(self.raw_config, sort_keys=True).encode() + b"".join(digests)).hexdigest()


def read_config(location: Location) -> RawConfig:
    raw = read_json_object(location.folder / "config.json")
    if raw.get("quantization_config"):
        raise UserError(f"{location.name} is quantised. Start from the unquantised checkpoint.")
    return raw


def hosted_config(raw: RawConfig) -> tuple[RawConfig, Family]:
    """The config in a family that supports grouped-query attention, and that family."""
    if isinstance(model_type := raw.get("model_type"), str) and model_type in HOSTS:
        raw = HOSTS[model_type].config(raw, parse_config(raw))
    return raw, family_of(raw.get("model_type"))


def hosted(checkpoint: Checkpoint) -> Checkpoint:
    """The same function, as a checkpoint of a family that supports grouped-query attention."""
    host = HOSTS.get(checkpoint.config.model_type)
    if host is None:
        return checkpoint
    raw_config, _ = hosted_config(checkpoint.raw_config)
    tensors = host.tensors(checkpoint.tensors, checkpoint.config)
    return replace(checkpoint, raw_config=raw_config, tensors=tensors)


def open_checkpoint(location: Location) -> Checkpoint:
    raw_config = read_config(location)
    model = skeleton(parse_config(raw_config))
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    expected = shapes | {
        part: size for name, shape in shapes.items() for part, size in stored_parts(name, shape).items()
    }
    location.download_weights()
    files = weight_files(location.folder)
    tensors: LazyTensors = {}
    weights = list(map(WatchedFile, files))
    for file, watched in zip(files, weights, strict=True):
        for stored_name, (shape, is_float, read) in stored_tensors(file).items():
            spellings = (stored_name, f"{model.base_model_prefix}.{stored_name}", _OLD_NAMES.get(stored_name))
            name = next((spelling for spelling in spellings if spelling in expected), None)
            if name is None and _STALE_BUFFER.fullmatch(stored_name):
                continue
            if not is_float:
                raise UserError(f"{stored_name} in {file} is quantised. Start from the unquantised checkpoint.")
            if name is None or shape != expected[name]:
                raise _disagreement(location, stored_name, shape, expected.get(name or ""))
            tensors[name] = partial(_read_unchanged, watched, read)

    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    for head, embedding in tied.items():
        if embedding not in tensors and head in tensors:
            tensors[embedding] = tensors.pop(head)
    tensors = stacked(tensors, shapes)
    if missing := sorted(shapes.keys() - tensors.keys() - tied.keys()):
        raise UserError(
            f"config.json in {location.name} calls for {len(missing)} tensors that the weights lack, such as "
            f"{missing[0]}. Restore the original config.json and all the weight files."
        )
    working = (WatchedFile(location.folder / name) for name in location.working_files())
    return Checkpoint(location, raw_config, tensors, files, (*weights, *working))


def _read_unchanged(file: WatchedFile, read: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Tensors are read by their file's name, sometimes days after it was checked."""
    file.require_unchanged()
    return read()


def _disagreement(
    location: Location, name: str, stored: tuple[int, ...], expected: tuple[int, ...] | None
) -> UserError:
    found = f"has shape {list(stored)}, not {list(expected)}" if expected else "has no place in the model"
    hint = "Restore the config.json that came with these weights."
    if expected and re.search(r"\.(k|v|qkv)_proj\.", name) and stored[1:] == expected[1:]:
        hint = "If num_key_value_heads was edited by hand, restore it: `uptrain convert` sets it for you."
    return UserError(f"config.json in {location.name} disagrees with the weights: {name} {found}. {hint}")
