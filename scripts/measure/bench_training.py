"""Time uptrain's steps beside transformers.Trainer and plain distillation, into training.json.

Every contender gets the same random weights, batch and trained weights. Nothing is downloaded.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import numpy as np
import torch
import transformers
from measuring import record, with_peak_gb
from shapes import CONFIGS, random_checkpoint
from torch.nn import functional

from uptrain.checkpoint.config import skeleton
from uptrain.checkpoint.reader import Checkpoint
from uptrain.data.mixture import Mixture
from uptrain.data.parts import write_part
from uptrain.data.store import write_store
from uptrain.engine.attention import kernel_name
from uptrain.engine.method import Method
from uptrain.engine.schedule import Schedule
from uptrain.engine.trainer import Trainer
from uptrain.engine.weights import trains_in_full
from uptrain.families import family_of
from uptrain.runtime.hardware import best_device, device_name, fastest_float32, has_fast_bfloat16
from uptrain.runtime.launch import Launch
from uptrain.settings import Weights
from uptrain.training.corpus import Corpus

DEVICE = best_device()
DTYPE = torch.bfloat16 if has_fast_bfloat16(DEVICE) else torch.float32
WARM_UP_STEPS, TIMED_STEPS = (3, 8) if DEVICE.type == "cuda" else (1, 2)
LEARNING_RATE = 1e-5


@dataclass(frozen=True)
class Shape:
    """A model, what it is converted to, and a batch."""

    config: dict[str, Any]
    weights: Weights
    rows: int
    length: int
    converted: dict[str, Any] | None = None
    """The student's config. By default it has a quarter of the KV heads."""

    def teacher(self) -> Checkpoint:
        return random_checkpoint(self.config)

    def student(self) -> Checkpoint:
        grouped = self.config | {"num_key_value_heads": self.config["num_key_value_heads"] // 4}
        return random_checkpoint(self.converted or grouped)

    def token_ids(self) -> np.ndarray:
        return np.random.default_rng(0).integers(self.config["vocab_size"], size=(self.rows, self.length))


SHAPES = {
    "SmolLM2-1.7B": Shape(CONFIGS["SmolLM2-1.7B"], "all", rows=4, length=2048),
    # All of its weights, with their gradients and moments, would not fit on one 80 GB card.
    "Llama-2-7B": Shape(CONFIGS["Llama-2-7B"], "attention", rows=2, length=2048),
    "150k-vocabulary": Shape(CONFIGS["150k-vocabulary"], "all", rows=4, length=512),
}


@dataclass
class Run:
    first_loss: float
    step_ends: list[float]
    kernel: str
    flops_over_peak: float = 0.0
    """The seconds that a step would take at the hardware's peak."""

    def figures(self, shape: Shape, gigabytes: float, least_seconds: float) -> dict[str, object]:
        seconds = statistics.median(end - start for start, end in pairwise(self.step_ends[WARM_UP_STEPS - 1 :]))
        figures = {"tokens_per_second": shape.rows * shape.length / seconds, "mfu": least_seconds / seconds}
        figures |= {"peak_gb": gigabytes, "first_loss": self.first_loss}
        return {key: round(value, 3) for key, value in figures.items()} | {"kernel": self.kernel}


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


@fastest_float32()
def with_uptrain(shape: Shape, folder: Path, distill: bool, compiled: bool = False) -> Run:
    schedule = Schedule(shape.length, shape.rows, WARM_UP_STEPS + TIMED_STEPS)
    write_part(folder / "source-0", 0, shape.token_ids(), None)
    write_store(folder / "source-0/held-out", shape.token_ids())
    corpus = Corpus(folder, Mixture.of("random"), schedule, seed=0)
    options = {"micro_batch_tokens": schedule.batch_tokens, "activation_checkpointing": "never", "compile": compiled}
    method, student = Method(shape.weights, learning_rate=LEARNING_RATE, **options), shape.student()
    trainer = Trainer(student, shape.teacher() if distill else None, corpus, method, DTYPE, Launch(DEVICE))
    losses, ends = zip(*((trainer.step(step)["loss"], now()) for step in range(schedule.steps)), strict=True)
    flops = trainer.flops.of(corpus.batch(schedule.sequences(0)))
    return Run(losses[0], list(ends), kernel_name(trainer.pair.student.config), flops / trainer.flops.peak)


def stock_model(checkpoint: Checkpoint, weights: Weights | None) -> transformers.PreTrainedModel:
    model = skeleton(checkpoint.config)
    model.config.use_cache = False
    for name, read in checkpoint.tensors.items():
        trains = weights is not None and trains_in_full(name, Method(weights), family_of("llama"))
        weight = torch.nn.Parameter(read().to(torch.float32 if trains else DTYPE), trains)
        model.get_submodule(name.removesuffix(".weight")).weight = weight
    model.tie_weights()
    return model.to(DEVICE)


def with_transformers(shape: Shape, folder: Path) -> Run:
    ends: list[float] = []

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(now())

    steps = WARM_UP_STEPS + TIMED_STEPS
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=shape.rows,
        max_steps=steps,
        learning_rate=LEARNING_RATE,
        bf16=torch.bfloat16 == DTYPE,
        use_cpu=DEVICE.type == "cpu",
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.from_numpy(shape.token_ids())]
    model = stock_model(shape.student(), shape.weights)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Timer()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return Run(trainer.state.log_history[0]["loss"], ends, "sdpa")


def with_plain_distillation(shape: Shape, folder: Path) -> Run:
    student, teacher = stock_model(shape.student(), shape.weights), stock_model(shape.teacher(), None)
    weights = [weight for weight in student.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, LEARNING_RATE, fused=True)
    ids = torch.from_numpy(shape.token_ids()).to(DEVICE)

    def step() -> float:
        with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE):
            wanted, predicted = (
                model(ids).logits.flatten(0, 1).float().log_softmax(-1) for model in (teacher, student)
            )
        loss = functional.kl_div(predicted, wanted, reduction="batchmean", log_target=True)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    losses, ends = zip(*((step(), now()) for _ in range(WARM_UP_STEPS + TIMED_STEPS)), strict=True)
    return Run(losses[0], list(ends), "sdpa")


def measured(contender: Callable[[Shape, Path], Run], shape: Shape) -> tuple[Run, float]:
    """The run, and its peak memory in GB."""
    torch.compiler.reset()
    with tempfile.TemporaryDirectory() as folder:
        return with_peak_gb(partial(contender, shape, Path(folder)))


def compare(shape: Shape, compiled: bool) -> Iterator[tuple[str, dict[str, object]]]:
    for loss, rival, run_rival in (
        ("ce", "transformers.Trainer", with_transformers),
        ("distill", "plain distillation", with_plain_distillation),
    ):
        ours = partial(with_uptrain, distill=loss == "distill")
        contenders = {f"uptrain {loss}": ours, rival: run_rival}
        contenders |= {f"uptrain {loss} --compile": partial(ours, compiled=True)} if compiled else {}
        least_seconds = 0.0
        for name, contender in contenders.items():
            try:
                run, gigabytes = measured(contender, shape)
            except torch.OutOfMemoryError:
                yield name, {"out_of_memory": True}
                continue
            least_seconds = run.flops_over_peak or least_seconds
            yield name, run.figures(shape, gigabytes, least_seconds)


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES) if on_gpu else ["150k-vocabulary"])
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=on_gpu)
    parser.add_argument("--rehearse", action="store_true", help="One layer and 32 tokens, with nothing recorded.")
    arguments = parser.parse_args()
    for name in arguments.shapes:
        shape = SHAPES[name]
        if arguments.rehearse:
            shape = replace(shape, config=shape.config | {"num_hidden_layers": 1}, rows=2, length=16)
        figures = {}
        for contender, found in compare(shape, arguments.compile):
            print(name, contender, found, file=sys.stderr)
            figures[contender] = found
        if not arguments.rehearse:
            record("training", f"{name} on {device_name(DEVICE) if on_gpu else 'a CPU'}", figures)


if __name__ == "__main__":
    main()
