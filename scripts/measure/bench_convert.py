"""Time mean pooling against a plain copy of the same files, and measure its memory, into convert.json."""

import argparse
import os
import shutil
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from measuring import Usage, record, usage_of

from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import Manifest, Source, Stage
from uptrain.checkpoint.reader import open_checkpoint
from uptrain.checkpoint.writer import write_checkpoint
from uptrain.convert import convert
from uptrain.families import BLOCKS
from uptrain.settings import ConvertSettings


def timed_conversion(model: Path, groups: int, out: Path) -> Usage:
    os.sync()
    with usage_of(os.getpid()) as usage:
        convert(ConvertSettings(model=model, groups=groups, out=out))
    shutil.rmtree(out)
    return usage


def timed_copy(model: Path, out: Path) -> float:
    os.sync()
    with usage_of(os.getpid()) as usage:
        shutil.copytree(model, out)
    shutil.rmtree(out)
    return usage.seconds


def with_first_layers(model: str, layers: int, folder: Path) -> Path:
    source = open_checkpoint(locate(model))
    tensors = (
        (name, read())
        for name, read in source.tensors.items()
        if not name.startswith(BLOCKS) or int(name.removeprefix(BLOCKS).split(".")[1]) < layers
    )
    folder.mkdir()
    config = source.raw_config | {"num_hidden_layers": layers}
    manifest = Manifest(source=Source(model=model), stages=[Stage(command="cut", settings={"layers": layers})])
    write_checkpoint(folder, config, tensors, source, manifest)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B")
    parser.add_argument("--groups", type=int, default=8)
    arguments = parser.parse_args()
    source = open_checkpoint(locate(arguments.model))
    folder, layers = source.location.folder, source.config.num_hidden_layers
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        memory = {}
        for count in (layers // 4, layers // 2, layers):
            model = folder if count == layers else with_first_layers(arguments.model, count, Path(scratch, str(count)))
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                memory[count] = fresh.submit(timed_conversion, model, arguments.groups, out).result().anonymous_gb
        timed_conversion(folder, arguments.groups, out)  # Start-up: transformers imports a model's code on first use.
        rounds = [(timed_copy(folder, out), timed_conversion(folder, arguments.groups, out).seconds) for _ in range(5)]
    copying, converting = map(statistics.median, zip(*rounds, strict=True))
    figures = {"copy_seconds": copying, "convert_seconds": converting, "anonymous_gb_by_layers": memory}
    record("convert", f"{arguments.model} --groups {arguments.groups}", figures)


if __name__ == "__main__":
    main()
