"""Turn off each part of the fit in turn, into eval/fit-ablation.json. Scores are on WikiText-2's validation set."""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from measuring import record, usage_of
from quality import quality

from uptrain.convert import convert
from uptrain.convert.fit.effort import PLANS, Plan
from uptrain.settings import ConvertSettings

FULL = Plan(
    window=256, held_out=2, analysis=18, refit=24, curvature=4, block_steps=24, model_steps=24, first_block_steps=48
)
NO_BLOCK_PASS = replace(FULL, refit=0, block_steps=0, first_block_steps=0)
CLOSED_FORM = replace(NO_BLOCK_PASS, model_steps=0)
VARIANTS = {
    "all passes": FULL,
    "no refit": replace(FULL, refit=0),
    "no model pass": replace(FULL, model_steps=0),
    "no block pass": NO_BLOCK_PASS,
    "closed form": CLOSED_FORM,
    "closed form, neighbours grouped": replace(CLOSED_FORM, regroup=False),
    "closed form, no drills": replace(CLOSED_FORM, drills=False),
    "closed form, sink unprotected": replace(CLOSED_FORM, openings=False, first_tokens=0),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="Holds corpus/ and wikitext2/.")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("--only", nargs="+", default=[""], help="Run the variants whose names start with these.")
    arguments = parser.parse_args()
    data, prefix = arguments.data_dir, f"{arguments.model} --groups {arguments.groups}"
    record("fit-ablation", f"{prefix}: original", quality(arguments.model, data, "valid"))
    for name, plan in VARIANTS.items():
        if not name.startswith(tuple(arguments.only)):
            continue
        PLANS["default"] = plan
        with tempfile.TemporaryDirectory() as out:
            with usage_of(os.getpid()) as usage:
                convert(
                    ConvertSettings(
                        model=arguments.model, groups=arguments.groups, calibration=data / "corpus", out=out
                    )
                )
            record("fit-ablation", f"{prefix}: {name}", quality(out, data, "valid") | {"seconds": usage.seconds})


if __name__ == "__main__":
    main()
