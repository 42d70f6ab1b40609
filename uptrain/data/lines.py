"""The bytes and the lines of a local file, compressed or not."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import fsspec
import pyarrow
from fsspec.utils import infer_compression

from uptrain.data.faults import OnFault, refuse
from uptrain.errors import UserError, one_line

MAX_LINE_CHARACTERS = 100_000_000
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


@contextmanager
def opened(file: Path) -> Iterator[IO[bytes]]:
    try:
        compression = infer_compression(file.name.lower())
        if compression == "zstd":  # Where Python was built without zstd, fsspec takes a cut file for a shorter one.
            source = pyarrow.input_stream(file, compression)
        else:  # Through the file system object, because fsspec.open would read brackets in a name as a pattern.
            source = fsspec.filesystem("file").open(file, "rb", compression=compression)
        with source as stream:
            yield stream
    except UserError:
        raise
    except Exception as error:  # Each compression library has its own error type.
        if isinstance(error, OSError) and error.errno:
            raise  # The system's trouble, which may pass, and no reason to skip the file.
        raise UserError(f"{file} can't be read, and may be truncated: {one_line(error)}") from None


def read_lines(file: Path, on_fault: OnFault = refuse) -> Iterator[str]:
    """A line that is skipped comes as an empty one, so that the later ones keep their numbers."""
    with opened(file) as raw:
        encoding = json.detect_encoding(raw.read(4))
    with opened(file) as raw, io.TextIOWrapper(raw, encoding, errors="surrogateescape") as stream:
        pieces = iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), "")
        for number, line in enumerate(pieces, start=1):
            if problem := _problem_with(line):
                on_fault(UserError(f"{file}, line {number}: {problem}"), "a line")
                while not line.endswith("\n"):
                    line = next(pieces, "\n")
            yield "\n" if problem else line


def _problem_with(line: str) -> str | None:
    if len(line) > MAX_LINE_CHARACTERS:
        return f"over {MAX_LINE_CHARACTERS:,} characters. Split it."
    if "\0" in line[:4] or (not line.isascii() and _UNDECODED_BYTE.search(line)):
        return "this is not UTF-8 text. Save the file as UTF-8."
    return None
