"""Convert a model, uptrain it and keep the held-out curve, in uptraining.json."""

import argparse
import tempfile
from pathlib import Path

from measuring import record, run_uptrain
from quality import quality

from uptrain.report.metrics import read_metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversions", type=Path, required=True, help="Keeps them, for the next run to start from.")
    parser.add_argument("--score", action="store_true", help="Also use WikiText-2's test set. Never while tuning.")
    parser.add_argument("data_dir", type=Path, help="Holds corpus/ and wikitext2/.")
    parser.add_argument("model")
    parser.add_argument("groups")
    parser.add_argument("method")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="For uptrain train.")
    arguments = parser.parse_args()
    corpus = arguments.data_dir / "corpus"
    conversion = [arguments.model, "--groups", arguments.groups, "--method", arguments.method]
    converted = arguments.conversions / f"{Path(arguments.model).name}-{arguments.groups}-{arguments.method}"
    if not converted.exists():
        calibration = ["--calibration", corpus] * (arguments.method == "fit")
        run_uptrain("convert", *conversion, *calibration, "--out", converted)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "uptrained")
        usage = run_uptrain("train", "--model", converted, "--data", corpus, "--out", out, *arguments.options)
        metrics = read_metrics(out)
        validations = [row for row in metrics if "held_out_perplexity" in row]
        figures = {
            "peak_learning_rate": max(row.get("learning_rate", 0) for row in metrics),
            "held_out_perplexity": {row["tokens"]: round(row["held_out_perplexity"], 1) for row in validations},
            "held_out_kl": {row["tokens"]: round(row["held_out_kl"], 3) for row in validations if "held_out_kl" in row},
            "seconds": usage.seconds,
        }
        figures |= quality(out, arguments.data_dir, "test") if arguments.score else {}
    record("uptraining", f"{' '.join(conversion)}: {' '.join(arguments.options)}", figures)


if __name__ == "__main__":
    main()
