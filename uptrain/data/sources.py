"""Turn a DATA argument into a stream of documents."""

import glob
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from threading import Event

from uptrain.data.faults import OnFault, refuse
from uptrain.data.files import KNOWN_SUFFIXES, format_of, read_documents
from uptrain.data.hub import HUB_DATASET, HubDataset, commit_of
from uptrain.data.reading import Reading
from uptrain.data.records import Document
from uptrain.data.shards import Interleaved, Place
from uptrain.errors import UserError
from uptrain.runtime.folders import LOCK, require_permission
from uptrain.runtime.progress import warn_once

_OPEN_FILES = 32
# Each holds a row group or 10 MB in memory, and is fetched again up to its place at a resume.
_OPEN_HUB_SHARDS = 8


def documents(data: str, on_fault: OnFault = refuse, reading: Reading | None = None) -> Iterator[Document]:
    """The documents of DATA, always in the same order. A source that is missing or empty fails at the call."""
    return not_empty(stream_of(data, on_fault, reading or Reading(), None, Event()), data)


def stream_of(data: str, on_fault: OnFault, reading: Reading, place: Place, cancelled: Event) -> Interleaved:
    """From `place` on. Setting `cancelled` ends any wait for the hub."""
    name, field = with_field(data)
    if not (files := local_files(name)):
        dataset, shuffled = HubDataset(name, reading.commit, field, on_fault, cancelled), not reading.in_file_order
        return Interleaved(data, dataset.shards, dataset.read, _OPEN_HUB_SHARDS if shuffled else 1, shuffled, place)

    def read(number: int, done: int | None) -> Iterator[tuple[Document, Place]]:
        counted = enumerate(read_documents(files[number], field, on_fault), start=1)
        return ((document, count) for count, document in islice(counted, done, None))

    return Interleaved(data, len(files), read, _OPEN_FILES, True, place)


def not_empty(stream: Iterator[Document], data: str) -> Iterator[Document]:
    first = next(stream, None)
    if first is None:
        raise UserError(f"{data} is empty: it holds no text.")
    return chain([first], stream)


def pinned(data: str) -> str | None:
    """The present commit, if DATA names a hub dataset."""
    name, _ = with_field(data)
    return None if local_files(name) else commit_of(name)


def is_local(data: str) -> bool:
    """Whether anything is at DATA, as a path or as a glob."""
    place, _ = with_field(data)
    path = Path(place).expanduser()
    return path.exists() or any(glob.iglob(str(path), recursive=True))  # noqa: PTH207


def local_files(data: str) -> list[Path]:
    """The files that DATA names; none if it names a hub dataset."""
    path = require_permission(Path(data).expanduser())
    if path.is_file():
        if not format_of(path):
            raise UserError(f"The format of {data} is unknown. Use {KNOWN_SUFFIXES}, compressed or not.")
        return [path]
    if path.is_dir():
        found = glob.glob(f"{glob.escape(str(path))}/**", recursive=True)  # noqa: PTH207
    else:
        found = glob.glob(str(path), recursive=True)  # noqa: PTH207
    if broken := [file for file in sorted(map(Path, found)) if format_of(file) and not file.exists()]:
        raise UserError(f"{broken[0]} is a link to a file that is missing. Fetch that file, or remove the link.")
    candidates = [file for file in sorted(map(Path, found)) if file.is_file() and _may_be_data(file, path)]
    files = [file for file in candidates if format_of(file)]
    # Scripts lie beside many corpora, as notes and lists of packages lie beside code. The sizes tell which this is.
    code = {file for file in files if format_of(file) == "code"}
    if 2 * sum(file.stat().st_size for file in code) < sum(file.stat().st_size for file in files):
        files = [file for file in files if file not in code]
    else:
        files = [file for file in files if format_of(file) in ("code", "plain")]
    if files and (others := sorted(set(candidates) - set(files))):
        warn_once(f"{len(others)} other file(s) at {data} are not read, such as {others[0].name}.")
    if not files and (found or format_of(path) or not HUB_DATASET.fullmatch(data)):
        raise UserError(
            f"No data files found at {data}. Give a file, folder or glob ({KNOWN_SUFFIXES}), "
            "a hub dataset as owner/name, or self."
        )
    return files


def with_field(data: str) -> tuple[str, str | None]:
    """Split DATA#FIELD, unless the sign is part of a path."""
    match = re.fullmatch(r"(.+)#([\w -]+)", data)
    return (match[1], match[2]) if match and not Path(data).expanduser().exists() else (data, None)


def _may_be_data(file: Path, root: Path) -> bool:
    if file.stem.lower() in ("readme", "license", "licence") and format_of(file) in (None, "plain"):
        return False
    if file.name in ("dataset_info.json", "dataset_infos.json", "dataset_dict.json"):
        return False
    if file.name == "state.json" and file.with_name("dataset_info.json").exists():
        return False
    # An --out can be inside the data.
    return not any(_is_ours(folder) for folder in file.parents if folder not in (root, *root.parents))


def _is_ours(folder: Path) -> bool:
    return any((folder / name).exists() for name in (LOCK, "uptrain.json"))
