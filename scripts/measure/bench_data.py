"""Time reading, tokenising and storing data of one size and of ten times that, into data.json."""

import csv
import json
import os
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path

from measuring import Usage, record, usage_of
from transformers import AutoTokenizer

from uptrain.data.sources import documents
from uptrain.data.store import write_store
from uptrain.data.tokens import hold_out, tokenised

MEGABYTES = (2, 20)


def write_files(folder: Path, megabytes: int) -> None:
    chooser = random.Random(0)
    words = ["".join(chooser.choices("etaoinshrdlu", k=4)) for _ in range(5000)]
    texts = [" ".join(chooser.choices(words, k=400)) for _ in range(500 * megabytes)]
    (folder / "records.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (folder / "one-line.txt").write_text(" ".join(texts))
    with (folder / "table.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([["id", "text"], *enumerate(texts)])


def stored(folder: Path) -> dict[str, Usage]:
    tokenizer, usages = AutoTokenizer.from_pretrained("EleutherAI/pythia-70m"), {}
    for name in ("records.jsonl", "table.csv", "one-line.txt"):
        with usage_of(os.getpid()) as usages[name]:
            write_store(folder / "store", hold_out(tokenised(documents(str(folder / name)), tokenizer), name).rest)
    return usages


def main() -> None:
    for megabytes in MEGABYTES:
        with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            write_files(Path(scratch), megabytes)
            usages = fresh.submit(stored, Path(scratch)).result()
        record("data", f"{megabytes} MB", {name: asdict(usage) for name, usage in usages.items()})


if __name__ == "__main__":
    main()
