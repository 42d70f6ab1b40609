"""Find a model's files, in a folder or on the hub."""

import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from uptrain.errors import UserError, one_line

_HUB_NAME = re.compile(r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_GGUF = "GGUF files are for serving, and can't be converted. Start from the checkpoint that it was made from."
_WEIGHT_SUFFIXES = "bin ckpt gguf h5 mlmodel msgpack nemo npz onnx onnx_data ot pkl pt pth safetensors tflite"
# Weights in any format would still be the old model, and hidden files can hold secrets.
_NOT_SIDE_FILES = [
    *(f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES.split()),
    *("*.index.json", "*.tar", "*.zip", ".*", "uptrain.*", "uptrain-*"),
]
_CHAT_TEMPLATES = "additional_chat_templates"


@dataclass(frozen=True)
class Location:
    name: str
    """A hub name or an absolute path: what finds the model again from any working folder."""
    folder: Path
    revision: str | None = None
    """The hub commit, for a model from the hub."""

    def download_weights(self) -> None:
        if self.revision is None:
            return
        ignored = [pattern for pattern in _NOT_SIDE_FILES if pattern not in ("*.safetensors", "*.index.json")]
        _download(self.name, self.revision, ignore_patterns=[*ignored, "consolidated*", "*/*"])
        if not any(self.folder.glob("model*.safetensors")):
            _download(self.name, self.revision, allow_patterns=["pytorch_model*.bin"])

    def side_files(self) -> list[Path]:
        """Tokenizer, chat template, licence and the like, as paths relative to the folder."""
        files = [*self.folder.iterdir(), *self.folder.glob(f"{_CHAT_TEMPLATES}/*")]
        return [
            file.relative_to(self.folder)
            for file in sorted(files)
            if file.is_file() and not any(fnmatch(file.name, p) for p in [*_NOT_SIDE_FILES, "config.json"])
        ]


def locate(name: str, revision: str | None = None) -> Location:
    """Find a model. From the hub only its config is fetched, so that mistakes show before a long download."""
    path = Path(name).expanduser()
    if path.is_dir():
        return _with_config(Location(str(path.resolve()), path.resolve()))
    if path.exists():
        advice = _GGUF if path.suffix == ".gguf" else "Name the folder that holds config.json and the weights."
        raise UserError(f"{name} is a file. {advice}")
    if not (parts := _HUB_NAME.fullmatch(name)):
        raise UserError(f"There is no folder {name}, and that is not a hub name such as owner/model.")
    wanted = ["config.json", "adapter_config.json", f"{_CHAT_TEMPLATES}/*"]
    folder = _download(parts["name"], revision or parts["revision"], allow_patterns=wanted)
    return _with_config(Location(parts["name"], folder, revision=folder.name))


def _with_config(location: Location) -> Location:
    folder = location.folder
    # transformers would load such an adapter on top of the weights, or of another model's, without a word.
    if (folder / "adapter_config.json").exists():
        raise UserError(
            f"{location.name} holds a PEFT adapter. Merge it into its base model with `merge_and_unload()`, "
            "and save that in a new folder."
        )
    if not (folder / "config.json").exists():
        is_gguf = any(folder.glob("*.gguf")) or location.name.lower().endswith("gguf")
        raise UserError(f"{location.name} has no config.json. {_GGUF if is_gguf else 'It is not a whole checkpoint.'}")
    return location


def _download(
    name: str, revision: str | None, allow_patterns: list[str] | None = None, ignore_patterns: list[str] | None = None
) -> Path:
    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns)
        )
    except GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
    except RevisionNotFoundError:
        raise UserError(f"{name} has no branch, tag or commit {revision} on the hub.") from None
    except RepositoryNotFoundError:
        raise UserError(
            f"{name} is neither a folder nor a public hub model. Check the name, or run `hf auth login`."
        ) from None
    except OSError as error:
        raise UserError(f"{name} is not a folder, and the hub did not supply it: {one_line(error)}") from None
