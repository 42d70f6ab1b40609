"""Turn a DATA argument into a stream of documents."""

import glob
import os
import random
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from uptrain.data.faults import OnFault, refuse
from uptrain.data.files import KNOWN_SUFFIXES, format_of, read_documents
from uptrain.data.records import Document, Record, documents_of
from uptrain.errors import UserError, one_line
from uptrain.runtime.folders import LOCK
from uptrain.runtime.progress import warn_once

_HUB_DATASET = re.compile(r"(?P<path>\w[\w.-]*/\w[\w.-]*)(:(?P<name>[^:]*))?(:(?P<split>[^:]+))?")
_OPEN_FILES = 32


def documents(data: str, on_fault: OnFault = refuse) -> Iterator[Document]:
    """The documents of DATA, always in the same order. A source that is missing or empty fails at the call."""
    place, field = with_field(data)
    files = local_files(place)
    stream = _interleaved(files, field, on_fault) if files else _without_empty(_from_hub(place, field, on_fault))
    first = next(stream, None)
    if first is None:
        raise UserError(f"{data} is empty: it holds no text.")
    return chain([first], stream)


def is_local(data: str) -> bool:
    """Whether anything is at DATA, as a path or as a glob."""
    place, _ = with_field(data)
    return _exists(place) or any(glob.iglob(str(Path(place).expanduser()), recursive=True))  # noqa: PTH207


def local_files(data: str) -> list[Path]:
    """The files that DATA names; none if it names a hub dataset."""
    path = Path(data).expanduser()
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
    if not files and (found or format_of(path) or not _HUB_DATASET.fullmatch(data)):
        raise UserError(
            f"No data files found at {data}. Give a file, folder or glob ({KNOWN_SUFFIXES}), "
            "a hub dataset as owner/name, or self."
        )
    return files


def with_field(data: str) -> tuple[str, str | None]:
    """Split DATA#FIELD, unless the sign is part of a path."""
    match = re.fullmatch(r"(.+)#([\w -]+)", data)
    return (match[1], match[2]) if match and not _exists(data) else (data, None)


def _exists(path: str) -> bool:
    return os.path.exists(Path(path).expanduser())  # noqa: PTH110 (Path.exists raises for a name that is too long)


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


def _without_empty(stream: Iterator[Document]) -> Iterator[Document]:
    return (document for document in stream if not isinstance(document, str) or document.strip())


def _interleaved(files: list[Path], field: str | None, on_fault: OnFault) -> Iterator[Document]:
    """Take documents from the files in turn, so that a budget smaller than the corpus samples all of it."""
    shuffled = random.Random(0).sample(files, len(files))
    waiting = (_without_empty(read_documents(file, field, on_fault)) for file in shuffled)
    reading = deque(islice(waiting, _OPEN_FILES))
    while reading:
        reader = reading.popleft()
        if (text := next(reader, None)) is None:
            reading.extend(islice(waiting, 1))
        else:
            reading.append(reader)
            yield text


def _from_hub(data: str, field: str | None, on_fault: OnFault) -> Iterator[Document]:
    import datasets

    parts = _HUB_DATASET.fullmatch(data)
    assert parts
    try:
        records = datasets.load_dataset(
            parts["path"], parts["name"] or None, split=parts["split"] or "train", streaming=True
        )
        yield from documents_of(_hub_records(records, data, on_fault), field, on_fault)
    except UserError:
        raise
    except Exception as error:  # Network, authentication and format errors share no base class.
        raise UserError(
            f"{data} is not a local path, and can't be streamed as a hub dataset "
            f"(owner/name[:config[:split]]): {one_line(error)}"
        ) from None


def _hub_records(dataset: Any, data: str, on_fault: OnFault) -> Iterator[tuple[str, Record]]:
    """A shard at a time, since `datasets` can't go on past a damaged file. Trouble with the network is no damage."""
    for number in range(dataset.num_shards):
        where = f"{data}, shard {number + 1}"
        try:
            for row, record in enumerate(dataset.shard(dataset.num_shards, number), start=1):
                yield f"{where}, row {row}", record
        except OSError:
            raise
        except (ValueError, EOFError) as error:
            on_fault(UserError(f"{where} can't be read: {one_line(error)}"), "the rest of a shard")
