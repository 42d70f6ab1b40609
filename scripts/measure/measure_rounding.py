"""Score a model and its conversions with their caches rounded, into rounding.json."""

import argparse
import tempfile
from pathlib import Path

from measuring import record, run_uptrain

from uptrain.report.results import Results

OPTIONS = ("--tasks", "perplexity,kl", "--windows", "4", "--round-first", "fp8,q8_0,q4_0", "--round-others", "fp8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="Holds wikitext2/.")
    parser.add_argument("original")
    parser.add_argument("conversions", nargs="+", help="Folders, whose names label the rows.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        models = arguments.original, *arguments.conversions
        run_uptrain("eval", *models, *OPTIONS, "--data-dir", arguments.data_dir, "--out", out)
        rows = {
            Path(model.label).name: {"kv_bytes_per_token": model.kv_bytes_per_token}
            | {task: round(score.value, 4) for task, score in model.scores.items()}
            for model in Results.read(Path(out)).models
        }
    record("rounding", arguments.original, rows)


if __name__ == "__main__":
    main()
