"""Time training, decoding and the fit for every target, on random weights of a real shape, into stages.json."""

import argparse
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from bench_training import DEVICE, SHAPES, Shape, measured, with_uptrain
from measuring import record, with_peak_gb
from shapes import CONTEXT, llama, one_of_each_target, save_random_model

from uptrain.checkpoint.manifest import read_manifest
from uptrain.convert import convert
from uptrain.convert.fit.effort import PLANS
from uptrain.runtime.hardware import device_name
from uptrain.runtime.progress import show_logs
from uptrain.serving.bench import bench
from uptrain.settings import BenchSettings, ConvertSettings
from uptrain.targets import Target

# Most of a fit's time is in proportion to the layers, and all 24 for every target would overrun scripts/gpu.
FITTED_LAYERS = 4


@dataclass
class Stages:
    """Speed does not depend on the weights' values, so only `fitting` fits anything."""

    shape: Shape
    batch: int
    """Of the requests that are decoded at the whole context."""
    scratch: Path

    @cached_property
    def original(self) -> Path:
        return save_random_model(self.shape.config, self.scratch / "original")

    def training(self, target: Target, config: dict[str, Any]) -> dict[str, Any]:
        shape = replace(self.shape, weights="blocks", converted=config)
        run, gigabytes = measured(partial(with_uptrain, distill=True), shape)
        return run.figures(shape, gigabytes, run.flops_over_peak)

    def decoding(self, target: Target, config: dict[str, Any]) -> dict[str, Any]:
        models = [self.original, save_random_model(config, self.scratch / target.label)]
        contexts = [128, CONTEXT if DEVICE.type == "cuda" else 1024]
        result = bench(BenchSettings(models=models, batches=[1, self.batch], contexts=contexts))
        for row in (*result.prefill, *result.decode):
            row.model = Path(row.model).name
        print(result)
        before, after = result.decode[-2:]
        gain = after.tokens_per_second / before.tokens_per_second
        possible = after.roofline_tokens_per_second / before.roofline_tokens_per_second
        return {"share_of_roofline_gain": round(gain / possible, 3)} | result.model_dump(include={"prefill", "decode"})

    def fitting(self, target: Target, config: dict[str, Any]) -> dict[str, Any]:
        shallow = self.shape.config | {"num_hidden_layers": FITTED_LAYERS}
        source, out = self.scratch / "shallow", self.scratch / f"fitted-{target.label}"
        if not source.exists():
            save_random_model(shallow, source)
        options = next(each for each in one_of_each_target(shallow) if type(each) is type(target)).options
        began = time.perf_counter()
        _, gigabytes = with_peak_gb(
            partial(convert, ConvertSettings(model=source, method="fit", effort="quick", out=out, **options))
        )
        figures = {"layers": FITTED_LAYERS, "seconds": round(time.perf_counter() - began), "peak_gb": gigabytes}
        return figures | {"held_out_kl": read_manifest(out).stages[-1].results["held_out_kl"]}


def main() -> int:
    names = ["training", "decoding", "fitting"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rehearse", action="store_true", help="Tiny sizes for a CPU, with nothing recorded.")
    arguments = parser.parse_args()
    shape, batch, failed = SHAPES["SmolLM2-1.7B"], 16, False
    if arguments.rehearse:
        shape, batch = Shape(llama(FITTED_LAYERS, 64, 96, 4, 320, tied=True), "all", rows=2, length=16), 2
        PLANS["quick"] = replace(PLANS["quick"], window=64, calibration=4, steps=2)
    elif DEVICE.type != "cuda":
        parser.error("There is no GPU here, and a CPU would take hours. Try --rehearse.")
    show_logs()
    with tempfile.TemporaryDirectory() as scratch:
        stages, targets = Stages(shape, batch, Path(scratch)), one_of_each_target(shape.config)
        for name in arguments.only:
            for target, config in targets.items():
                try:
                    figures = getattr(stages, name)(target, config)
                except Exception:  # Time on a GPU is dear, so one failure must not cost the other figures.
                    traceback.print_exc()
                    failed = True
                    continue
                if arguments.rehearse:
                    print(name, target, {key: value for key, value in figures.items() if not isinstance(value, list)})
                else:
                    record("stages", f"{name} {target} on {device_name(DEVICE)}", figures)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
