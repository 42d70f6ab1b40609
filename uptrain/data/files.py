"""Read documents from one local file."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import fsspec
import pyarrow.parquet
from fsspec.utils import infer_compression

from uptrain.data.records import CHAT_FIELDS, Document, Record, documents_of, fields_among
from uptrain.errors import UserError, one_line

MAX_LINE_CHARACTERS = 100_000_000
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


def format_of(file: Path) -> str | None:
    name = file.name.lower()
    return _FORMATS.get(Path(Path(name).stem if infer_compression(name) else name).suffix)


def read_documents(file: Path, field: str | None = None) -> Iterator[Document]:
    kind = format_of(file)
    if kind in ("plain", "code"):
        return _plain(file)
    readers = {"table": _table, "parquet": _parquet, "arrow": _arrow}
    return documents_of(readers[kind](file, field) if kind in readers else read_records(file), field)


def read_lines(file: Path) -> Iterator[str]:
    with _opened(file) as raw, io.TextIOWrapper(raw, encoding="utf-8-sig") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(f"{file}, line {number}: over {MAX_LINE_CHARACTERS:,} characters. Split it.")
            if "\0" in line[:4]:  # UTF-16 without a byte-order mark decodes as UTF-8, into nonsense.
                raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.")
            yield line


def read_records(file: Path) -> Iterator[tuple[str, Record]]:
    """Each object of a JSON Lines file, or of a file that is one JSON array, after its place in words."""
    if next((line for line in read_lines(file) if line.strip()), "").lstrip().startswith("["):
        yield from _array(file)
        return
    for number, line in enumerate(read_lines(file), start=1):
        if not line.strip():
            continue
        where, rule = f"{file}, line {number}", "JSON Lines has one whole object on each line."
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{where}: {error.msg}. {rule}") from None
        if not isinstance(record, dict):
            raise UserError(f"{where}: not an object. {rule}")
        yield where, record


def _array(file: Path) -> Iterator[tuple[str, Record]]:
    try:
        records = json.loads("".join(read_lines(file)))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {error.lineno}: {error.msg}. Give one array of objects, or JSON Lines."
        ) from None
    for number, record in enumerate(records, start=1):
        if not isinstance(record, dict):
            raise UserError(f"{file}, item {number}: not an object.")
        yield f"{file}, item {number}", record


@contextmanager
def _opened(file: Path) -> Iterator[IO[bytes]]:
    try:
        compression = infer_compression(file.name.lower())
        if compression == "zstd":  # fsspec's reader takes a cut file for a shorter one.
            opened = pyarrow.input_stream(file, compression)
        else:  # Through the file system object, because fsspec.open would read brackets in a name as a pattern.
            opened = fsspec.filesystem("file").open(file, "rb", compression=compression)
        with opened as stream:
            yield stream
    except UserError:
        raise
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except Exception as error:  # Each compression library has its own error type.
        raise UserError(f"{file} can't be read, and may be truncated: {one_line(error)}") from None


def _plain(file: Path) -> Iterator[str]:
    lines: list[str] = []
    size = 0
    for line in read_lines(file):
        lines.append(line)
        size += len(line)
        if size >= _PLAIN_DOCUMENT_CHARACTERS:
            yield "".join(lines)
            lines, size = [], 0
    yield "".join(lines).rstrip("\n")


def _parquet(file: Path, field: str | None) -> Iterator[tuple[str, Record]]:
    with _opened(file) as stream:
        table = pyarrow.parquet.ParquetFile(stream)
        for batch in table.iter_batches(batch_size=256, columns=_useful(table.schema_arrow, field, file)):
            yield from ((str(file), record) for record in batch.to_pylist())


def _arrow(file: Path, field: str | None) -> Iterator[tuple[str, Record]]:
    """As `Dataset.save_to_disk` writes them."""
    with _opened(file) as stream:
        for batch in pyarrow.ipc.open_stream(stream):
            yield from ((str(file), record) for record in batch.select(_useful(batch.schema, field, file)).to_pylist())


def _useful(schema: pyarrow.Schema, field: str | None, file: Path) -> list[str]:
    """Not images, embeddings and the like, which would take most of the time."""
    names = {*fields_among(schema.names, field, str(file)), *CHAT_FIELDS}
    return [
        each.name for each in schema if each.name in names or each.type in (pyarrow.string(), pyarrow.large_string())
    ]


def _table(file: Path, field: str | None) -> Iterator[tuple[str, Record]]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    header = next((line for line in read_lines(file) if line.strip()), "")
    # Spreadsheets write semicolons wherever the comma is the decimal mark.
    separator = "\t" if ".tsv" in file.name.lower() else max(",;\t", key=header.count)
    reader = csv.reader(read_lines(file), delimiter=separator, skipinitialspace=f"{separator} " in header, strict=True)
    rows = (cells for cells in reader if "".join(cells).strip())
    try:
        if not (names := [name.strip() for name in next(rows, [])]):
            return
        fields_among(names, field, f"{file}, line {reader.line_num} (the header)")
        for cells in rows:
            if len(cells) != len(names):
                raise csv.Error(f"{len(cells)} cells, where the header has {len(names)}")
            if separator == "\t" and any(_looks_like_rows(cell, len(names)) for cell in cells):
                raise csv.Error("a quote mark joins what look like separate rows")
            yield f"{file}, line {reader.line_num}", dict(zip(names, cells, strict=True))
    except csv.Error as error:
        raise UserError(
            f"{file}, line {reader.line_num}: {error}. A text with separators, quotes or line breaks must be quoted."
        ) from None


def _looks_like_rows(cell: str, columns: int) -> bool:
    """Many programs write TSV with no quoting, so a text that starts with a quote mark swallows the rows after it."""
    _, *later = cell.split("\n")
    return bool(later) and all(line.count("\t") == columns - 1 > 0 for line in later[:-1]) and "\t" in later[-1]
