"""Run a shipped recipe on local text and sets, and keep its scores and time in eval/recipes.json."""

import argparse
import tempfile
from pathlib import Path

from measuring import record, run_uptrain

from uptrain.report.results import Results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="Keep the run here.")
    parser.add_argument("data_dir", type=Path, help="Holds corpus/ and the sets.")
    parser.add_argument("recipe")
    arguments = parser.parse_args()
    corpus = arguments.data_dir / "corpus"
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch, "run")
        options = ["--calibration", corpus, "--data", corpus, "--data-dir", arguments.data_dir, "--cache-dir", scratch]
        usage = run_uptrain("run", arguments.recipe, *options, "--out", out)
        models = {
            model.label: {"kv_bytes_per_token": model.kv_bytes_per_token}
            | {task: round(score.value, 3) for task, score in model.scores.items()}
            for model in Results.read(out / "eval").models
        }
    command = f"uptrain run {arguments.recipe} --calibration DATA/corpus --data DATA/corpus --data-dir DATA"
    record("recipes", arguments.recipe, {"command": command, "models": models, "minutes": round(usage.seconds / 60, 1)})


if __name__ == "__main__":
    main()
