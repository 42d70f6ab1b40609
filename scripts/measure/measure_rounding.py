"""Score a model and its conversions with their caches rounded, into rounding.json."""

import argparse
from pathlib import Path

from measuring import evaluated, record

OPTIONS = ("--tasks", "perplexity,kl", "--windows", "4", "--round-first", "fp8,q8_0,q4_0", "--round-others", "fp8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="Holds wikitext2/.")
    parser.add_argument("original")
    parser.add_argument("conversions", nargs="+", help="Folders, whose names label the rows.")
    arguments = parser.parse_args()
    models = evaluated(arguments.original, *arguments.conversions, *OPTIONS, "--data-dir", arguments.data_dir)
    rows = {
        name: {"kv_bytes_per_token": model.kv_bytes_per_token}
        | {task: round(score.value, 4) for task, score in model.scores.items()}
        for name, model in models.items()
    }
    record("rounding", arguments.original, rows)


if __name__ == "__main__":
    main()
