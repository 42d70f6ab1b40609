"""results.json, and the table that every view of it shows."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from uptrain.checkpoint.manifest import read_versioned

RESULTS = "results.json"
REPORT = "report.html"
FORMAT_VERSION = 1
TITLES = {"perplexity": "Perplexity", "mmlu": "MMLU", "gsm8k": "GSM8K", "humaneval": "HumanEval"}


class Answer(BaseModel):
    task: str
    question: int
    correct: bool
    response: str


class Score(BaseModel):
    metric: str
    value: float
    count: int
    """Questions asked, or tokens predicted."""
    total: int | None = None
    """Questions in the whole benchmark."""
    shots: int | None = None
    answers: list[Answer] = []

    def __str__(self) -> str:
        return f"{self.value:,.2f}" if self.metric == "perplexity" else f"{self.value:.1%}"


class ModelResult(BaseModel):
    label: str
    model: str
    fingerprint: str
    stored_dtype: str
    compute_dtype: str
    parameters: int
    kv_bytes_per_token: int
    """Counted in a real cache, at the width of the stored dtype."""
    scores: dict[str, Score]


class Results(BaseModel):
    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]
    versions: dict[str, str]
    perplexity_text: str | None
    models: list[ModelResult]

    @classmethod
    def read(cls, folder: Path) -> "Results":
        return read_versioned(folder / RESULTS, cls)

    def header(self) -> list[str]:
        return ["Model", "KV bytes/token", "KV size", *(TITLES[task] for task in self.models[0].scores)]

    def rows(self) -> list[list[str]]:
        full = self.models[0].kv_bytes_per_token
        return [
            [m.label, f"{m.kv_bytes_per_token:,}", f"{m.kv_bytes_per_token / full:.1%}", *map(str, m.scores.values())]
            for m in self.models
        ]

    def notes(self) -> list[str]:
        """How each score was measured."""
        notes = []
        for task, score in self.models[0].scores.items():
            if score.total is None:
                method = f"{score.count:,} tokens of {self.perplexity_text}; lower is better"
            elif score.count < score.total:
                method = (
                    f"{score.shots}-shot {score.metric} on a sample of {score.count:,} of {score.total:,} questions"
                )
            else:
                method = f"{score.shots}-shot {score.metric} on all {score.total:,} questions"
            notes.append(f"{TITLES[task]}: {method}.")
        return notes

    def __str__(self) -> str:
        name, *figures = self.header()
        table = Table(name, *(Column(title, justify="right") for title in figures), box=None, pad_edge=False)
        for row in self.rows():
            table.add_row(*map(Text, row))  # As plain strings, brackets in a name would be read as markup.
        console = Console(width=1000, color_system=None)
        with console.capture() as captured:
            console.print(table)
        return "\n".join([captured.get(), *self.notes()])
