"""The rows of a CSV or TSV file, as spreadsheets and other programs write them."""

import csv
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from uptrain.data.faults import OnFault, refuse
from uptrain.data.lines import MAX_LINE_CHARACTERS, read_lines
from uptrain.errors import UserError
from uptrain.runtime.progress import warn_once

_LINES_SEARCHED = 50
_MOST_CELLS_IN_A_TITLE = 2
_QUOTING = "A text with separators, quotes or line breaks must be quoted."


class _Start(NamedTuple):
    lines_before: int
    columns: int
    separator: str


def read_rows(
    file: Path, starts_table: Callable[[list[str]], bool], on_fault: OnFault = refuse
) -> Iterator[tuple[str, list[str]]]:
    """Each row after its place in words. A title may stand above the first one that `starts_table` accepts."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    head = list(islice(read_lines(file, on_fault), _LINES_SEARCHED))
    # Spreadsheets write semicolons wherever the comma is the decimal mark.
    separators = "\t" if ".tsv" in file.name.lower() else ",;\t"
    starts = [start for separator in separators if (start := _start(head, separator, starts_table))]
    usual = _Start(0, 0, max(separators, key=next(filter(str.strip, head), "").count))
    above, _, separator = min(starts, key=lambda start: (start.lines_before, -start.columns), default=usual)
    if any(line.strip(f" \n{separator}") for line in head[:above]):
        warn_once(f"The table in {file} starts at line {above + 1}. What is above that is taken for a title.")
    first = next(csv.reader(head[above:], delimiter=separator), [])
    is_padded = len(first) > 1 and all(cell.startswith(" ") for cell in first[1:])
    lines = islice(read_lines(file, on_fault), above, None)
    reader, columns = csv.reader(lines, delimiter=separator, skipinitialspace=is_padded, strict=True), 0
    while True:
        lines_read = reader.line_num
        try:
            if (cells := next(reader, None)) is None:
                return
            if "".join(cells).strip() and cells != ["```"]:
                columns = columns or len(cells)
                _require_one_row(cells, columns, separator)
                yield f"{file}, line {above + reader.line_num}", cells
        except csv.Error as error:
            fault = UserError(f"{file}, line {above + reader.line_num}: {error}. {_QUOTING}")
            on_fault(fault, f"{reader.line_num - lines_read} line(s)")


def _start(head: list[str], separator: str, starts_table: Callable[[list[str]], bool]) -> _Start | None:
    reader, above = csv.reader(head, delimiter=separator, skipinitialspace=True), 0
    for cells in reader:
        if starts_table([cell.strip() for cell in cells]):
            return _Start(above, len(cells), separator)
        if len([cell for cell in cells if cell.strip()]) > _MOST_CELLS_IN_A_TITLE:
            break
        above = reader.line_num
    return None


def _require_one_row(cells: list[str], columns: int, separator: str) -> None:
    if len(cells) != columns:
        raise csv.Error(f"{len(cells)} cells, where the first row has {columns}")
    if separator == "\t" and any(_looks_like_rows(cell, columns) for cell in cells):
        raise csv.Error("a quote mark joins what look like separate rows")


def _looks_like_rows(cell: str, columns: int) -> bool:
    """Many programs write TSV with no quoting, so a text that starts with a quote mark swallows the rows after it."""
    _, *later = cell.split("\n")
    return bool(later) and all(line.count("\t") == columns - 1 > 0 for line in later[:-1]) and "\t" in later[-1]
