"""What the measurement scripts share. Linux only, because they read /proc."""

import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from uptrain.report.results import ModelResult, Results

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "eval/results"


@dataclass
class Usage:
    seconds: float = 0.0
    """By the clock, less any time that the process spent suspended."""
    anonymous_gb: float = 0.0
    """The peak. Pages of mapped files don't count, since the system takes them back when it needs to."""


@contextmanager
def usage_of(process: int) -> Iterator[Usage]:
    usage, finished, began = Usage(), threading.Event(), time.perf_counter()

    def watch() -> None:
        nonlocal began
        looked = began
        while not finished.wait(0.02):
            try:
                status = Path(f"/proc/{process}/status").read_text()
            except OSError:
                return
            before, looked = looked, time.perf_counter()
            began += (looked - before) * ("T (stopped)" in status)
            kilobytes = re.findall(r"RssAnon:\s+(\d+)", status)
            usage.anonymous_gb = max([usage.anonymous_gb, *(round(int(n) * 1024 / 1e9, 2) for n in kilobytes)])

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield usage
    finally:
        usage.seconds = round(time.perf_counter() - began, 2)
        finished.set()
        watcher.join()


def with_peak_gb[T](work: Callable[[], T]) -> tuple[T, float]:
    """The work's result, and its peak memory: on the GPU if there is one, else this process's."""
    gc.collect()
    if not torch.cuda.is_available():
        with usage_of(os.getpid()) as usage:
            result = work()
        return result, usage.anonymous_gb
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return work(), round(torch.cuda.max_memory_allocated() / 1e9, 2)


def run_uptrain(*arguments: str | Path, stdout: Path | None = None) -> Usage:
    """Exits if the command fails."""
    with stdout.open("w") if stdout else nullcontext() as stream:
        process = subprocess.Popen([sys.executable, "-m", "uptrain", *arguments], stdout=stream)
    with usage_of(process.pid) as usage:
        if process.wait():
            sys.exit(process.returncode)
    return usage


def evaluated(*arguments: str | Path) -> dict[str, ModelResult]:
    """What `uptrain eval` finds, by the last part of each model's name."""
    with tempfile.TemporaryDirectory() as out:
        run_uptrain("eval", *arguments, "--out", out)
        return {Path(model.label).name: model for model in Results.read(Path(out)).models}


def record(name: str, key: str, figures: dict[str, Any]) -> None:
    """Replace one entry of eval/results/NAME.json."""
    cpu = Path("/proc/cpuinfo").read_text()
    (model, *_) = re.findall(r"model name\s*: (.*)", cpu) or ["CPU"]
    cores = len(os.sched_getaffinity(0))
    hardware = f"{cores} core{'s' * (cores > 1)} of {model}, {'with' if 'bf16' in cpu else 'no'} bfloat16 instructions"
    if torch.cuda.is_available():
        hardware = f"{torch.cuda.get_device_name()} with torch {torch.__version__}, beside {cores} cores of {model}"
    file = RESULTS / f"{name}.json"
    entries = json.loads(file.read_text()) if file.exists() else {}
    entries[key] = figures | {"hardware": hardware}
    file.write_text(json.dumps(dict(sorted(entries.items())), indent=1) + "\n")
    print(key, json.dumps(figures), flush=True)
