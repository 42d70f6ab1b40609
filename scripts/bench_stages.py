"""Time decoding, training and the fit on a GPU, with random weights of a real shape, into eval/stages.json."""

import argparse
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from measuring import record, with_peak_gb
from shapes import CONFIGS, save_random_model
from uptrain.convert.target import target_config

from uptrain.checkpoint.manifest import read_manifest
from uptrain.convert import convert
from uptrain.report.metrics import read_metrics
from uptrain.runtime.hardware import best_device, device_name
from uptrain.runtime.progress import show_logs
from uptrain.serving.bench import bench
from uptrain.settings import BenchSettings, ConvertSettings, TrainSettings
from uptrain.training import train

SHAPE, GROUPS = "SmolLM2-1.7B", 8


def decoding(config: dict[str, Any], source: Path) -> dict[str, Any]:
    """Speed does not depend on the weights' values, so nothing is fitted for this."""
    models = [source]
    for name, widen in ((f"groups-{GROUPS}", 1), (f"groups-{GROUPS}-widen-2", 2)):
        models.append(save_random_model(target_config(config, GROUPS, widen), source.with_name(name)))
    result = bench(BenchSettings(models=models, batches="1,24,96", contexts="128,2k,8k"))
    for row in (*result.prefill, *result.decode):
        row.model = Path(row.model).name
    print(result)
    return result.model_dump(include={"prefill", "decode"})


def fitting(config: dict[str, Any], source: Path) -> dict[str, Any]:
    out = convert(ConvertSettings(model=source, groups=GROUPS, method="fit", out=source.with_name("fitted"))).out
    return {"held_out_kl": read_manifest(out).stages[-1].results["held_out_kl"]}


def training(config: dict[str, Any], source: Path) -> dict[str, Any]:
    """The batch is the default for a budget of 1B tokens, and documents have the lengths of web pages."""
    random, text = np.random.default_rng(0), source.with_name("text.jsonl")
    with text.open("w") as stream:
        for length in random.lognormal(6, 1, size=2000).astype(int) + 1:
            words = " ".join(f"w{number}" for number in random.integers(1, config["vocab_size"], size=length))
            print(json.dumps({"text": words}), file=stream)
    pooled = convert(ConvertSettings(model=source, groups=GROUPS, out=source.with_name("pooled"))).out
    sizes = {"tokens": "800k", "batch_tokens": 65_536}
    metrics = read_metrics(train(TrainSettings(model=pooled, data=text, out=source.with_name("trained"), **sizes)).out)
    speeds = {name: statistics.median(row[name] for row in metrics[1:]) for name in ("tokens_per_second", "mfu")}
    return speeds | {"held_out_kl": [metrics[0]["held_out_kl"], metrics[-1]["held_out_kl"]]}


def main() -> None:
    stages = {stage.__name__: stage for stage in (decoding, training, fitting)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=stages, default=list(stages))
    arguments = parser.parse_args()
    if best_device().type != "cuda":
        parser.error("There is no GPU here, and a CPU would take hours.")
    show_logs()
    with tempfile.TemporaryDirectory() as scratch:
        source = save_random_model(CONFIGS[SHAPE], Path(scratch, "original"))
        for name in arguments.only:
            began = time.perf_counter()
            figures, peak_gb = with_peak_gb(partial(stages[name], CONFIGS[SHAPE], source))
            figures |= {"seconds": round(time.perf_counter() - began), "peak_gb": peak_gb}
            record("stages", f"{name} on {device_name(best_device())}", figures)


if __name__ == "__main__":
    main()
