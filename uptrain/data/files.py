"""Read documents from one local file."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import fsspec
import pyarrow.parquet
from fsspec.utils import infer_compression

from uptrain.data.records import CHAT, Document, document_of, field_among
from uptrain.errors import UserError, one_line

MAX_LINE_CHARACTERS = 100_000_000
# Plain text has no document boundaries, so it is cut at the first line end after this many characters.
_PLAIN_DOCUMENT_CHARACTERS = 32_000
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".raw"), "plain"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json lines"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "parquet",
}
KNOWN_SUFFIXES = ", ".join(_FORMATS)


def format_of(file: Path) -> str | None:
    name = file.name.lower()
    return _FORMATS.get(Path(Path(name).stem if infer_compression(name) else name).suffix)


def read_documents(file: Path, field: str | None = None) -> Iterator[Document]:
    kind = format_of(file)
    if kind == "json lines":
        return (document_of(record, field, where) for where, record in read_records(file))
    return _plain(file) if kind == "plain" else _parquet(file, field) if kind == "parquet" else _table(file, field)


def read_lines(file: Path) -> Iterator[str]:
    with _opened(file, "rt", encoding="utf-8-sig") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(f"{file}, line {number}: over {MAX_LINE_CHARACTERS:,} characters. Split it.")
            if "\0" in line[:4]:  # UTF-16 without a byte-order mark decodes as UTF-8, into nonsense.
                raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.")
            yield line


def read_records(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSON Lines file, after its place in words."""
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


@contextmanager
def _opened(file: Path, mode: str, **options: str) -> Iterator[IO[Any]]:
    try:
        # Through the file system object, because fsspec.open would read brackets in a name as a pattern.
        compression = infer_compression(file.name.lower())
        with fsspec.filesystem("file").open(file, mode, compression=compression, **options) as stream:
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


def _parquet(file: Path, field: str | None) -> Iterator[Document]:
    with _opened(file, "rb") as stream:
        table = pyarrow.parquet.ParquetFile(stream)
        names = table.schema_arrow.names
        columns = [name for name in names if name in (field_among(names, field, str(file)), CHAT)]
        for batch in table.iter_batches(batch_size=256, columns=columns):
            yield from (document_of(record, field, str(file)) for record in batch.to_pylist())


def _table(file: Path, field: str | None) -> Iterator[Document]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    header = next((line for line in read_lines(file) if line.strip()), "")
    # Spreadsheets write semicolons wherever the comma is the decimal mark.
    separator = "\t" if ".tsv" in file.name.lower() else max(",;\t", key=header.count)
    reader = csv.reader(read_lines(file), delimiter=separator, skipinitialspace=f"{separator} " in header, strict=True)
    rows = (cells for cells in reader if "".join(cells).strip())
    try:
        if not (names := [name.strip() for name in next(rows, [])]):
            return
        column = names.index(field_among(names, field, f"{file}, line {reader.line_num} (the header)"))
        for cells in rows:
            if len(cells) != len(names):
                raise csv.Error(f"{len(cells)} cells, where the header has {len(names)}")
            yield cells[column]
    except csv.Error as error:
        raise UserError(
            f"{file}, line {reader.line_num}: {error}. A text with separators, quotes or line breaks must be quoted."
        ) from None
