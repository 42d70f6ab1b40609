"""Read documents from one local file."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow.parquet
from fsspec.utils import infer_compression

from uptrain.data.faults import OnFault, refuse
from uptrain.data.lines import opened, read_lines
from uptrain.data.records import CHAT_FIELDS, Document, Record, documents_of, fields_among, names_a_document
from uptrain.data.tables import read_rows
from uptrain.errors import UserError

# Plain text has no document boundaries, so it is cut at the first line end after this many characters.
_PLAIN_DOCUMENT_CHARACTERS = 32_000
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".raw"), "plain"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json lines"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
KNOWN_SUFFIXES = ", ".join(_FORMATS) + " or source code"
_CODE_SUFFIXES = "c cc cpp cs go h hpp java js kt lua php py r rb rs scala sh sql swift ts"
_FORMATS |= {f".{suffix}": "code" for suffix in _CODE_SUFFIXES.split()}
# What people add to JSON by hand, and holds no data: a comment, a code fence, a last comma. Strings match to be kept.
_NOT_DATA = re.compile(r'("(?:[^"\\]|\\.)*+"?)|^[ \t]*(?://|#|```).*|,(?=\s*(?:[}\]]|\Z))', re.MULTILINE)


def format_of(file: Path) -> str | None:
    name = file.name.lower()
    return _FORMATS.get(Path(Path(name).stem if infer_compression(name) else name).suffix)


def read_documents(file: Path, field: str | None = None, on_fault: OnFault = refuse) -> Iterator[Document]:
    try:
        match format_of(file):
            case "plain" | "code":
                yield from _plain(read_lines(file, on_fault))
                return
            case "table":
                records = _table(file, field, on_fault)
            case "parquet":
                records = _numbered(_parquet(file, field), file)
            case "arrow":
                records = _numbered(_arrow(file, field), file)
            case _:
                records = read_records(file, on_fault)
        yield from documents_of(records, field, on_fault)
    except UserError as fault:
        on_fault(fault, "the rest of a file")


def read_records(file: Path, on_fault: OnFault = refuse) -> Iterator[tuple[str, Record]]:
    """Each object of a JSON Lines file, or of a file that is one JSON array, after its place in words."""
    starts = (_NOT_DATA.sub(r"\1", line.lstrip()[:3]).strip() for line in read_lines(file, on_fault))
    first = next(filter(None, starts), "")
    for where, item in _array_items(file) if first.startswith("[") else _line_items(file, on_fault):
        if isinstance(item, dict):
            yield where, item
        else:
            on_fault(UserError(f"{where}: not an object. Give one object for each record."), "a record")


def _line_items(file: Path, on_fault: OnFault) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(read_lines(file, on_fault), start=1):
        where = f"{file}, line {number}"
        try:
            yield from ((where, item) for item in _json_in(line))
        except json.JSONDecodeError as error:
            on_fault(UserError(f"{where}: {error.msg}. JSON Lines has one whole object on each line."), "a line")


def _array_items(file: Path) -> Iterator[tuple[str, Any]]:
    try:
        (items,) = _json_in("".join(read_lines(file)))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {error.lineno}: {error.msg}. Give one array of objects, or JSON Lines."
        ) from None
    return ((f"{file}, item {number}", item) for number, item in enumerate(items, start=1))


def _json_in(text: str) -> list[Any]:
    """The one value in a text, or none."""
    try:
        with suppress(json.JSONDecodeError):
            return [json.loads(text)]
        data = _NOT_DATA.sub(r"\1", text)
        return [json.loads(data)] if data.strip() else []
    except json.JSONDecodeError:
        raise
    except ValueError, RecursionError:
        raise json.JSONDecodeError("A number is too long, or the nesting too deep", text, 0) from None


def _plain(source: Iterable[str]) -> Iterator[str]:
    lines: list[str] = []
    size = 0
    for line in source:
        lines.append(line)
        size += len(line)
        if size >= _PLAIN_DOCUMENT_CHARACTERS:
            yield "".join(lines)
            lines, size = [], 0
    yield "".join(lines).rstrip("\n")


def _numbered(batches: Iterable[list[Record]], file: Path) -> Iterator[tuple[str, Record]]:
    return ((f"{file}, row {number}", record) for number, record in enumerate(chain.from_iterable(batches), start=1))


def _parquet(file: Path, field: str | None) -> Iterator[list[Record]]:
    with opened(file) as stream:
        table = pyarrow.parquet.ParquetFile(stream)
        for batch in table.iter_batches(batch_size=256, columns=_useful(table.schema_arrow, field, file)):
            yield batch.to_pylist()


def _arrow(file: Path, field: str | None) -> Iterator[list[Record]]:
    """As `Dataset.save_to_disk` writes them."""
    with opened(file) as stream:
        for batch in pyarrow.ipc.open_stream(stream):
            yield batch.select(_useful(batch.schema, field, file)).to_pylist()


def _useful(schema: pyarrow.Schema, field: str | None, file: Path) -> list[str]:
    """Not images, embeddings and the like, which would take most of the time."""
    names = {*fields_among(schema.names, field, str(file)), *CHAT_FIELDS}
    return [
        each.name for each in schema if each.name in names or each.type in (pyarrow.string(), pyarrow.large_string())
    ]


def _table(file: Path, field: str | None, on_fault: OnFault) -> Iterator[tuple[str, Record]]:
    rows = read_rows(file, lambda names: names_a_document(names, field), on_fault)
    if header := next(rows, None):
        names = [name.strip() for name in header[1]]
        fields = fields_among(names, field, f"{header[0]} (the header)")
        if twice := [name for name in fields if names.count(name) > 1]:
            raise UserError(f'{header[0]}: two columns are called "{twice[0]}". Rename one.')
        yield from ((where, dict(zip(names, cells, strict=True))) for where, cells in rows)
