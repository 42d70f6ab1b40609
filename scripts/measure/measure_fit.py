"""Time one fit and score it, into fit.json. With no conversion options, score the original."""

import argparse
import tempfile
from dataclasses import asdict
from pathlib import Path

from measuring import record, run_uptrain
from quality import quality


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="Keep the checkpoint here.")
    parser.add_argument("data_dir", type=Path, help="Holds corpus/, wikitext2/, gsm8k/ and humaneval/.")
    parser.add_argument("model")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="For uptrain convert.")
    arguments = parser.parse_args()
    key = " ".join([arguments.model, *arguments.options])
    if not arguments.options:
        record("fit", key, quality(arguments.model, arguments.data_dir, "test"))
        return
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch, "fitted")
        places = ["--calibration", arguments.data_dir / "corpus", "--out", out]
        usage = run_uptrain("convert", arguments.model, *arguments.options, *places)
        record("fit", key, quality(out, arguments.data_dir, "test") | asdict(usage))


if __name__ == "__main__":
    main()
