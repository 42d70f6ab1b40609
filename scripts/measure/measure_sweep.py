"""Score the shapes that vLLM loads, with and without an FP8 cache, beside rounded originals, into sweep.json."""

import argparse
import tempfile
from pathlib import Path

from measuring import record

from uptrain.convert.sweep import sweep
from uptrain.settings import SweepSettings

OPTIONS = {"server": "vllm", "cache": "50%,25%", "round_first": "fp8,q4_0", "round_others": "fp8"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="Holds corpus/.")
    parser.add_argument("model")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        result = sweep(
            SweepSettings(model=arguments.model, calibration=arguments.data_dir / "corpus", out=out, **OPTIONS)
        )
    rows = {
        (row.options or "original") + row.suffix: {"cache": row.cache} | row.scores.model_dump()
        for row in result.candidates
    }
    record("sweep", arguments.model, rows | {"seconds": result.seconds})


if __name__ == "__main__":
    main()
