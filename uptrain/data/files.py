"""Read documents from one local file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import fsspec
import pyarrow.parquet
from fsspec.utils import infer_compression

from uptrain.errors import UserError, one_line

Chat = list[dict[str, Any]]
Document = str | Chat

TEXT_FIELD, CHAT_FIELD = "text", "messages"
MAX_LINE_CHARACTERS = 100_000_000
# Plain text has no document boundaries, so it is cut at the first line end after this many characters.
_PLAIN_DOCUMENT_CHARACTERS = 32_000
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".raw"), "plain"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json lines"),
    ".parquet": "parquet",
}
KNOWN_SUFFIXES = ", ".join(_FORMATS)


def format_of(file: Path) -> str | None:
    name = file.name.lower()
    return _FORMATS.get(Path(Path(name).stem if infer_compression(name) else name).suffix)


def read_documents(file: Path) -> Iterator[Document]:
    kind = format_of(file)
    if kind == "json lines":
        return (document_of(record, where) for where, record in read_records(file))
    return _parquet(file) if kind == "parquet" else _plain(file)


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


def document_of(record: dict[str, Any], where: str) -> Document:
    if TEXT_FIELD not in record and CHAT_FIELD not in record:
        raise UserError(
            f'{where}: each record needs a "{TEXT_FIELD}" or "{CHAT_FIELD}" field, '
            f"but it has {', '.join(record) or 'none'}."
        )
    if chat := record.get(CHAT_FIELD):
        if not isinstance(chat, list) or not all(isinstance(turn, dict) and "role" in turn for turn in chat):
            raise UserError(f'{where}: "{CHAT_FIELD}" must be a list of objects, each with a "role" and "content".')
        return chat
    text = record.get(TEXT_FIELD)
    if text is not None and not isinstance(text, str):
        raise UserError(f'{where}: "{TEXT_FIELD}" must be a string, not {type(text).__name__}.')
    return text or ""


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


def _parquet(file: Path) -> Iterator[Document]:
    with _opened(file, "rb") as stream:
        table = pyarrow.parquet.ParquetFile(stream)
        columns = [name for name in (TEXT_FIELD, CHAT_FIELD) if name in table.schema_arrow.names] or None
        for batch in table.iter_batches(batch_size=256, columns=columns):
            yield from (document_of(record, str(file)) for record in batch.to_pylist())
