"""A run's metrics, as JSON Lines."""

import json
from pathlib import Path

from uptrain.checkpoint.location import METRICS
from uptrain.runtime.folders import write_atomically

Metrics = dict[str, float]


def append_metrics(work: Path, metrics: Metrics) -> None:
    with (work / METRICS).open("a") as stream:
        stream.write(json.dumps(metrics) + "\n")


def read_metrics(work: Path) -> list[Metrics]:
    """Without a last line that a crash cut short."""
    path = work / METRICS
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def rewind_metrics(work: Path, step: int) -> None:
    """Forget the steps that a resumed run is about to repeat."""
    kept = [metrics for metrics in read_metrics(work) if step and metrics["step"] <= step]
    write_atomically(work / METRICS, "".join(json.dumps(metrics) + "\n" for metrics in kept))
