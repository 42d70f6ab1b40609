"""Change each part of a fit's steps in turn, into fit-ablation.json. Scores are on WikiText-2's validation set."""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from measuring import record, usage_of
from quality import lost_first_tokens, quality

from uptrain.checkpoint.manifest import read_manifest
from uptrain.convert import convert
from uptrain.convert.fit import job
from uptrain.settings import ConvertSettings

VARIANTS = {
    "default": {},
    "no layer loss": {"layer_weight": 1e-12},  # At 0 the layers' errors, which a fit records, aren't measured.
    "momentum 0.9": {"momentum": 0.9},
    "no guard on first tokens": {"guards_first_tokens": False},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="Holds corpus/ and wikitext2/.")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("--only", nargs="+", default=list(VARIANTS), choices=VARIANTS)
    arguments = parser.parse_args()
    data, usual = arguments.data_dir, job.METHOD
    options = {"model": arguments.model, "groups": arguments.groups, "calibration": data / "corpus", "effort": "quick"}
    for name in arguments.only:
        job.METHOD = replace(usual, **VARIANTS[name])
        with tempfile.TemporaryDirectory() as out:
            with usage_of(os.getpid()) as usage:
                convert(ConvertSettings(out=out, **options))
            figures = {"held_out_kl": read_manifest(Path(out)).stages[-1].results["held_out_kl"]}
            figures |= quality(out, data, "valid") | {"seconds": usage.seconds}
            figures["lost_of_every_fifth_first_token"] = lost_first_tokens(out, arguments.model)
            record("fit-ablation", f"{arguments.model} --groups {arguments.groups}: {name}", figures)


if __name__ == "__main__":
    main()
