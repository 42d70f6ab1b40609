"""Time one conversion and score it, into fit.json. With no conversion options, score the original."""

import argparse
import tempfile
from dataclasses import asdict
from pathlib import Path

from measuring import record, run_uptrain
from quality import LAYOUTS, lettered_choices, quality, quality_at, wikitext


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="Keep the checkpoints here.")
    parser.add_argument("--tokens", help="Then uptrain it on this budget, and score that too.")
    parser.add_argument("--length", type=int, help="Score one text of this many tokens too.")
    parser.add_argument("--mmlu", type=int, help="Ask this many of MMLU's questions too.")
    parser.add_argument("--inline-mmlu", type=int, help="And this many in a layout that no drill has.")
    parser.add_argument("--only-wikitext", action="store_true", help="Enough for a model that pooling has ruined.")
    parser.add_argument("data_dir", type=Path, help="Holds corpus/, wikitext2/, gsm8k/ and humaneval/.")
    parser.add_argument("model")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="For uptrain convert.")
    arguments = parser.parse_args()
    key, corpus = " ".join([arguments.model, *arguments.options]), arguments.data_dir / "corpus"

    def scores(model: str | Path) -> dict[str, float | str]:
        found = (wikitext if arguments.only_wikitext else quality)(model, arguments.data_dir, "test")
        found |= quality_at(arguments.length, model, arguments.data_dir) if arguments.length else {}
        for layout in LAYOUTS:
            if count := getattr(arguments, layout):
                found |= lettered_choices(model, arguments.data_dir, count, layout)
        return found

    if not arguments.options:
        record("fit", key, scores(arguments.model))
        return
    with tempfile.TemporaryDirectory() as scratch:
        fitted, trained = (Path(arguments.out or scratch, name) for name in ("fitted", "uptrained"))
        calibration = () if "--method mean" in key else ("--calibration", corpus)
        usage = run_uptrain("convert", arguments.model, *arguments.options, *calibration, "--out", fitted)
        record("fit", key, scores(fitted) | asdict(usage))
        if tokens := arguments.tokens:
            usage = run_uptrain("train", "--model", fitted, "--data", corpus, "--tokens", tokens, "--out", trained)
            record("fit", f"{key}, then {tokens} tokens", scores(trained) | asdict(usage))


if __name__ == "__main__":
    main()
