"""The test sets, from the hub or from a folder that holds them in their original formats."""

import hashlib
import random
from pathlib import Path
from typing import Any

import datasets

from uptrain.data.files import read_records
from uptrain.data.lines import read_lines
from uptrain.data.tables import read_rows
from uptrain.errors import UserError, one_line
from uptrain.runtime.digests import file_digest

Rows = list[dict[str, Any]]
Splits = dict[str, Rows]

_FOLDERS = ("mmlu", "gsm8k", "humaneval", "wikitext2")
_MMLU_LETTERS = ["A", "B", "C", "D"]
_MMLU_HEADER = "ANSWER"


def sample(total: int, limit: int | None, seed: int) -> list[int]:
    """The numbers of the questions to ask, in order."""
    return sorted(random.Random(seed).sample(range(total), min(limit or total, total)))


def identity_of(folder: Path) -> str:
    """Changes with the content of any set in it."""
    files = sorted(file for name in _FOLDERS for file in folder.glob(f"{name}/**/[!.]*") if file.is_file())
    return hashlib.sha256(b"".join(map(file_digest, files))).hexdigest()[:16]


def mmlu(folder: Path | None) -> dict[str, Splits]:
    """By subject."""
    if folder is None:
        subjects: dict[str, Splits] = {}
        for split in ("test", "dev"):
            for row in _from_hub("cais/mmlu", "all", split):
                subjects.setdefault(row["subject"], {"test": [], "dev": []})[split].append(row)
        return subjects
    names = [file.name.removesuffix("_test.csv") for file in sorted(folder.glob("mmlu/test/[!.]*_test.csv"))]
    if not names:
        raise UserError(f"--data-dir has no MMLU: expected {folder}/mmlu/test/SUBJECT_test.csv.")
    return {
        name: {split: _mmlu_rows(_find(folder, f"mmlu/{split}/{name}_{split}.csv")) for split in ("test", "dev")}
        for name in names
    }


def gsm8k(folder: Path | None, splits: tuple[str, ...] = ("train", "test")) -> Splits:
    if folder is None:
        return {split: _from_hub("openai/gsm8k", "main", split) for split in splits}
    fields = ("question", "answer")
    return {split: _json_rows(_find(folder, f"gsm8k/{split}.jsonl"), fields) for split in splits}


def humaneval(folder: Path | None, fields: tuple[str, ...] = ("prompt", "test", "entry_point")) -> Splits:
    if folder is None:
        return {"test": _from_hub("openai/openai_humaneval", None, "test")}
    return {"test": _json_rows(_find(folder, "humaneval/HumanEval.jsonl"), fields)}


def wikitext(folder: Path | None) -> str:
    if folder is None:
        # The hub's copy empties the blank lines, which the original file writes as a space.
        return "".join(row["text"] or " \n" for row in _from_hub("Salesforce/wikitext", "wikitext-2-raw-v1", "test"))
    return "".join(read_lines(_find(folder, "wikitext2/wiki.test.raw")))


def _from_hub(path: str, name: str | None, split: str) -> Rows:
    try:
        return datasets.load_dataset(path, name, split=split).to_list()
    except Exception as error:  # Network, authentication and format errors share no base class.
        raise UserError(
            f"{path} can't be loaded from the hub, so give --data-dir or other --tasks: {one_line(error)}"
        ) from None


def _find(folder: Path, name: str) -> Path:
    for path in (folder / name, folder / f"{name}.gz"):
        if path.is_file():
            return path
    raise UserError(f"--data-dir lacks {folder / name}. Add it, or leave its task out of --tasks.")


def _not_empty(rows: Rows, file: Path) -> Rows:
    if not rows:
        raise UserError(f"{file} is empty.")
    return rows


def _json_rows(file: Path, fields: tuple[str, ...]) -> Rows:
    rows = []
    for where, record in read_records(file):
        if not all(isinstance(record.get(field), str) for field in fields):
            raise UserError(f"{where}: expected the text fields {', '.join(fields)}.")
        rows.append({field: record[field] for field in fields})
    return _not_empty(rows, file)


def _mmlu_rows(file: Path) -> Rows:
    rows: Rows = []
    for where, cells in read_rows(file, lambda cells: _mmlu_answer(cells) in (*_MMLU_LETTERS, _MMLU_HEADER)):
        if (answer := _mmlu_answer(cells)) in _MMLU_LETTERS:
            rows.append({"question": cells[0], "choices": cells[1:5], "answer": _MMLU_LETTERS.index(answer)})
        elif rows or answer != _MMLU_HEADER:
            raise UserError(f"{where}: expected a question, four choices and a letter from A to D, in that order.")
    return _not_empty(rows, file)


def _mmlu_answer(cells: list[str]) -> str:
    return cells[5].strip().upper() if len(cells) > 5 and not "".join(cells[6:]).strip() else ""
