"""Turn a DATA argument into a stream of documents."""

import glob
import random
import re
from collections import deque
from collections.abc import Iterator
from functools import cache
from itertools import chain, islice
from pathlib import Path

from uptrain.data.files import KNOWN_SUFFIXES, format_of, read_documents
from uptrain.data.records import Document, documents_of
from uptrain.errors import UserError, one_line
from uptrain.runtime.folders import LOCK
from uptrain.runtime.progress import log

_HUB_DATASET = re.compile(r"(?P<path>\w[\w.-]*/\w[\w.-]*)(:(?P<name>[^:]*))?(:(?P<split>[^:]+))?")
_OPEN_FILES = 32


def documents(data: str) -> Iterator[Document]:
    """The documents of DATA, always in the same order. A source that is missing or empty fails at the call."""
    place, field = with_field(data)
    files = local_files(place)
    stream = _interleaved(files, field) if files else _without_empty(_from_hub(place, field))
    first = next(stream, None)
    if first is None:
        raise UserError(f"{data} is empty: it holds no text.")
    return chain([first], stream)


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
    candidates = [file for file in sorted(map(Path, found)) if file.is_file() and _may_be_data(file, path)]
    # Scripts lie beside many corpora, so source code counts only where there is nothing else.
    files = [file for file in candidates if format_of(file) not in (None, "code")]
    files = files or [file for file in candidates if format_of(file)]
    if files and (others := sorted(set(candidates) - set(files))):
        _warn_once(f"{len(others)} other file(s) at {data} are not read, such as {others[0].name}.")
    if not files and (found or format_of(path) or not _HUB_DATASET.fullmatch(data)):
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
    if file.stem.lower() in ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict"):
        return False
    if file.name == "state.json" and file.with_name("dataset_info.json").exists():
        return False
    # An --out can be inside the data.
    return not any(_is_ours(folder) for folder in file.parents if folder not in (root, *root.parents))


def _is_ours(folder: Path) -> bool:
    return any((folder / name).exists() for name in (LOCK, "uptrain.json"))


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _without_empty(stream: Iterator[Document]) -> Iterator[Document]:
    return (document for document in stream if not isinstance(document, str) or document.strip())


def _interleaved(files: list[Path], field: str | None) -> Iterator[Document]:
    """Take documents from the files in turn, so that a budget smaller than the corpus samples all of it."""
    waiting = (_without_empty(read_documents(file, field)) for file in random.Random(0).sample(files, len(files)))
    reading = deque(islice(waiting, _OPEN_FILES))
    while reading:
        reader = reading.popleft()
        if (text := next(reader, None)) is None:
            reading.extend(islice(waiting, 1))
        else:
            reading.append(reader)
            yield text


def _from_hub(data: str, field: str | None) -> Iterator[Document]:
    import datasets

    parts = _HUB_DATASET.fullmatch(data)
    assert parts
    try:
        records = datasets.load_dataset(
            parts["path"], parts["name"] or None, split=parts["split"] or "train", streaming=True
        )
        yield from documents_of(((data, record) for record in records), field)
    except UserError:
        raise
    except Exception as error:  # Network, authentication and format errors share no base class.
        raise UserError(
            f"{data} is not a local path, and can't be streamed as a hub dataset "
            f"(owner/name[:config[:split]]): {one_line(error)}"
        ) from None
