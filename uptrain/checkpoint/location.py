"""Find a model's files, in a folder or on the hub."""

import json
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePath

from uptrain.checkpoint.hub import Repository
from uptrain.checkpoint.manifest import MANIFEST
from uptrain.checkpoint.weight_index import PICKLED_WEIGHTS, WEIGHTS, weight_files
from uptrain.errors import UserError
from uptrain.runtime.folders import read_json_object, require_permission
from uptrain.runtime.progress import log

METRICS, SEEN = "uptrain-metrics.jsonl", "uptrain-seen.npz"
_CONFIG, _ADAPTER_CONFIG, _TOKENIZER_CONFIG = "config.json", "adapter_config.json", "tokenizer_config.json"
_HUB_NAME = re.compile(r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_GGUF = "GGUF files are for serving, and can't be converted. Start from the checkpoint that it was made from."
_WEIGHT_SUFFIXES = "bin ckpt gguf h5 mlmodel msgpack nemo npz onnx onnx_data ot pkl pt pth safetensors tflite"
# Weights in any format would still be the old model, and hidden files can hold secrets.
_NOT_SIDE_FILES = [
    *(f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES.split()),
    *("*.index.json", "*.tar", "*.zip", ".*", "uptrain.*", "uptrain-*", _CONFIG),
]
_WORKING_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *(
        "vocab.txt",
        "merges.txt",
        "tokenizer.model*",
        "spiece.model",
        "sentencepiece*.model",
        "tiktoken.model",
        "*.tiktoken",
    ),
    *("tekken.json", "*.jinja", "chat_template.json", "generation_config.json"),
]
_PAPERS = ["readme*", "licen[cs]e*", "*_licen[cs]e*", "copying*", "notice*", "use_policy*", "code_of_conduct*"]
_CHAT_TEMPLATES = "additional_chat_templates"
# What to ask for where the hub gives no listing.
_USUAL_SIDE_FILES = [
    *(_TOKENIZER_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model", "spiece.model", "tekken.json", "tiktoken.model"),
    *("chat_template.jinja", "chat_template.json", f"{_CHAT_TEMPLATES}/tool_use.jinja", f"{_CHAT_TEMPLATES}/rag.jinja"),
    *("generation_config.json", "README.md", "README-source.md", "USE_POLICY.md"),
    *(f"{stem}{suffix}" for stem in ("LICENSE", "NOTICE") for suffix in ("", ".txt", ".md")),
]


@dataclass(frozen=True)
class Location:
    name: str
    """A hub name or an absolute path: what finds the model again from any working folder."""
    folder: Path
    revision: str | None = None
    """The hub commit, for a model from the hub."""

    @property
    def public_name(self) -> str:
        """For files that may be published: a local model is named without the path to it."""
        return self.name if self.revision else self.folder.name

    def download_weights(self) -> None:
        """With the side files, which come first so that an interrupted download can't pass for a whole one."""
        if self.revision is None:
            return
        repository = Repository(self.name, self.revision)
        if _has_weights(self.folder) and not repository.serves(_CONFIG):
            cached = ", ".join(map(str, self.side_files())) or "none"
            log.warning("The hub is not serving %s, so only its cached side files are used: %s.", self.name, cached)
            return
        _fetch_side_files(repository, self.folder)
        _fetch_weights(repository)

    def side_files(self) -> list[Path]:
        """Tokenizer, chat template, licence and the like, as paths relative to the folder."""
        files = sorted([*self.folder.iterdir(), *self.folder.glob(f"{_CHAT_TEMPLATES}/*")])
        return list(filter(_is_side_file, (file.relative_to(self.folder) for file in files if file.is_file())))

    def working_files(self) -> list[Path]:
        """Those of the side files that decide what the model does."""
        return self._side_files_like(_WORKING_FILES)

    def needed_files(self) -> list[Path]:
        """Those that an output gets. Anything else in a model's folder may be private, and outputs get published."""
        return self._side_files_like([*_WORKING_FILES, *_PAPERS])

    def _side_files_like(self, patterns: list[str]) -> list[Path]:
        named = _named_by_configs(self.folder)
        return [
            file
            for file in self.side_files()
            if file.name in named or any(fnmatch(file.name.lower(), pattern) for pattern in patterns)
        ]


def locate(name: str, revision: str | None = None) -> Location:
    """Find a model. From the hub only its config and uptrain.json are fetched, so that mistakes show early."""
    path = require_permission(Path(name).expanduser())
    if path.is_dir():
        return _with_config(Location(str(path.resolve()), path.resolve()))
    if path.exists():
        advice = _GGUF if path.suffix == ".gguf" else "Name the folder that holds config.json and the weights."
        raise UserError(f"{name} is a file. {advice}")
    if not (parts := _HUB_NAME.fullmatch(name)):
        raise UserError(f"There is no folder {name}, and that is not a hub name such as owner/model.")
    named = Repository(parts["name"], revision or parts["revision"])
    if not (config := named.fetch(_CONFIG) or named.fetch(_ADAPTER_CONFIG)):
        # A mirror answers alike for a missing repository, revision or file.
        advice = _GGUF if named.name.lower().endswith("gguf") else "Check the name and any revision."
        raise UserError(f"{name} is not a folder, and the hub has no config.json for it. {advice}")
    commit = config.parent.name
    if (pinned := Repository(named.name, commit)).serves(_CONFIG):
        pinned.fetch_all([_ADAPTER_CONFIG, MANIFEST])
    return _with_config(Location(named.name, config.parent, commit))


def _with_config(location: Location) -> Location:
    folder = location.folder
    # transformers would load such an adapter on top of the weights, or of another model's, without a word.
    if (folder / _ADAPTER_CONFIG).exists():
        raise UserError(
            f"{location.name} holds a PEFT adapter. Merge it into its base model with `merge_and_unload()`, "
            "and save that in a new folder."
        )
    if not (folder / _CONFIG).exists():
        is_gguf = any(folder.glob("*.gguf")) or location.name.lower().endswith("gguf")
        raise UserError(f"{location.name} has no config.json. {_GGUF if is_gguf else 'It is not a whole checkpoint.'}")
    return location


def _is_side_file(file: PurePath) -> bool:
    return str(file.parent) in (".", _CHAT_TEMPLATES) and not any(fnmatch(file.name, each) for each in _NOT_SIDE_FILES)


def _has_weights(folder: Path) -> bool:
    try:
        return bool(weight_files(folder))
    except UserError:
        return False


def _fetch_side_files(repository: Repository, folder: Path) -> None:
    records = [MANIFEST, METRICS, SEEN]
    if not (listing := repository.listing()):
        repository.fetch_all([*_USUAL_SIDE_FILES, *records])
        repository.fetch_all(_named_by_configs(folder))
    elif withheld := repository.fetch_all(name for name in listing if name in records or _is_side_file(PurePath(name))):
        log.warning("The hub lists files of %s that it does not serve: %s.", repository.name, ", ".join(withheld))


def _named_by_configs(folder: Path) -> list[str]:
    """Modelling files, which outputs carry though uptrain never runs them, and tokenizers for particular versions."""
    names = []
    for config in (read_json_object(file) for name in (_CONFIG, _TOKENIZER_CONFIG) if (file := folder / name).exists()):
        # Each class is written as "module.Class", alone, in a list or in a mapping.
        names += [f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', json.dumps(config.get("auto_map")))]
        names += config.get("fast_tokenizer_files") or []
    return names


def _fetch_weights(repository: Repository) -> None:
    """In the order in which `weight_files` looks for them. It also reports a damaged index or a missing shard."""
    for name in (WEIGHTS, PICKLED_WEIGHTS):
        if repository.fetch(name):
            return
        if index := repository.fetch(f"{name}.index.json"):
            if isinstance(shards := read_json_object(index).get("weight_map"), dict):
                repository.fetch_all(map(str, shards.values()))
            return
    raise UserError(f"The hub has no {WEIGHTS} or {PICKLED_WEIGHTS} for {repository.name}, whole or in shards.")
