"""Time each command on a small input and on one ten times as large, by the command line and by Python."""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HOME
from measuring import record, run_uptrain

from uptrain.convert import convert
from uptrain.convert.sweep import sweep
from uptrain.evaluation import evaluate
from uptrain.recipe import COMMANDS
from uptrain.serving.bench import bench
from uptrain.serving.export import export
from uptrain.serving.plan import plan
from uptrain.training import train

TINY, SMALL, LARGE = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-1.7B"
CALLS: dict[str, Callable[[Any], object]] = {
    "plan": plan,
    "convert": convert,
    "sweep": sweep,
    "train": train,
    "eval": evaluate,
    "bench": bench,
    "export": export,
}


def cases(text: Path, scratch: Path) -> dict[str, tuple[str, dict[str, Any]]]:
    out, fit = scratch / "out", {"model": SMALL, "calibration": text, "effort": "quick"}
    found = {
        "fit": ("convert", fit | {"cache": "50%", "out": out}),
        "sweep of six shapes": ("sweep", fit | {"cache": "75%,50%,35%,25%,12.5%", "out": out}),
    }
    for size, model, times in (("small", SMALL, 1), ("large", LARGE, 10)):
        scoring = {"tasks": "perplexity", "text": text, "windows": 4 * times}
        found |= {
            f"plan, {size}": ("plan", {"model": model}),
            f"pooling, {size}": ("convert", {"model": model, "groups": 1, "out": out}),
            f"export, {size}": ("export", {"model": model, "gguf": out}),
            f"bench, {size}": ("bench", {"models": [model], "batches": 1, "contexts": 128}),
            f"train, {size}": (
                "train",
                {"model": scratch / "pooled", "data": text, "tokens": 2048 * times, "out": out},
            ),
            f"eval, {size}": ("eval", {"models": [TINY], "out": out} | scoring),
        }
    return found


def by_command_line(command: str, options: dict[str, Any]) -> None:
    options = dict(options)
    models = [] if command == "train" else options.pop("models", None) or [options.pop("model")]
    flags = [str(part) for name, value in options.items() for part in (f"--{name}", value)]
    run_uptrain(command, *models, *flags, stdout=Path(os.devnull))


def by_python(command: str, options: dict[str, Any]) -> None:
    """With uptrain imported already."""
    CALLS[command](COMMANDS[command](**options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--only", default="", help="The start of the names of the cases to time.")
    parser.add_argument("--ways", nargs="+", default=["command_line", "python"], choices=["command_line", "python"])
    arguments = parser.parse_args()
    os.environ["HF_HOME"] = HF_HOME  # It would follow XDG_CACHE_HOME.
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        by_python("convert", {"model": TINY, "groups": 2, "out": scratch / "pooled"})
        for name, case in cases(arguments.text, scratch).items():
            if not name.startswith(tuple(arguments.only.split(","))):
                continue
            seconds = {}
            for way in arguments.ways:
                # A new cache each time, or answers and calibrations would be reused.
                os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=scratch)
                began = time.perf_counter()
                {"command_line": by_command_line, "python": by_python}[way](*case)
                seconds[f"{way}_seconds"] = round(time.perf_counter() - began, 2)
                out = scratch / "out"
                shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
            record("commands", name, seconds)


if __name__ == "__main__":
    main()
