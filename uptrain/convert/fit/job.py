"""A fit: the closed form, and then the engine's steps, which are kept only if they help on held-out text."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.reader import Checkpoint
from uptrain.convert.assembly import assembled
from uptrain.convert.fit.closed_form import Solution, solve_decoder
from uptrain.convert.fit.effort import Plan, plan_for
from uptrain.convert.fit.encoder_decoder import solve_encoder_decoder
from uptrain.convert.fit.text import FitText
from uptrain.data.packed import with_long_jumps
from uptrain.engine.first_tokens import warn_of_lost_first_tokens
from uptrain.engine.loop import Diverged, Loop
from uptrain.engine.method import REFINING
from uptrain.engine.precision import compute_dtype
from uptrain.engine.trainer import Trainer
from uptrain.engine.weights import trained_tensors
from uptrain.errors import UserError
from uptrain.families.host import RawConfig
from uptrain.report.metrics import read_metrics
from uptrain.runtime.folders import require_disk_space, write_atomically
from uptrain.runtime.hardware import fastest_float32
from uptrain.runtime.launch import Launch
from uptrain.runtime.progress import log
from uptrain.settings import ConvertSettings
from uptrain.targets.converter import Converter

# At that KL nothing was dropped.
METHOD = replace(REFINING, guards_first_tokens=True, save_every=8, target_kl=1e-4)
# The few held-out windows seldom start with a lost token, so their KL doesn't show that harm. This is a guess at it.
_COST_OF_LOST_TOKENS = 1.25


@dataclass(frozen=True)
class Fitted:
    config: RawConfig
    tensors: Iterator[tuple[str, Tensor]]
    """Every process has to go through them."""
    results: dict[str, Any]
    text: FitText


@fastest_float32()
def fit(source: Checkpoint, converter: Converter, settings: ConvertSettings, work: Path, launch: Launch) -> Fitted:
    plan = plan_for(settings.effort, source.parameters, launch.device.type, settings.context)
    claim(work, source, launch)
    if converter.family.cross_attention:
        solution = solve_encoder_decoder(source, converter, settings, plan, work, launch)
    else:
        require_disk_space(work, 2 * source.size + calibration_bytes(converter, plan))
        solution = solve_decoder(BlockwiseModel(source, launch.device), converter, settings, plan, work, launch)
        if converter.adds_windows:
            held_out = with_long_jumps(solution.text.held_out, settings.context or converter.context, settings.seed)
            solution = replace(solution, text=replace(solution.text, held_out=[*held_out]))
    return _refined(assembled(source, converter, solution.config, solution.tensors), source, solution, settings, launch)


def claim(work: Path, source: Checkpoint, launch: Launch) -> None:
    """Other settings for the same model take the folder over, but a fit of another model is someone else's work."""
    record = work / "fit-source"
    has_work = any(work.glob("fit-*/statistics-*")) or any(work.glob("fit-*/closed-form"))
    if has_work and record.exists() and record.read_text() != source.fingerprint:
        raise UserError(f"{work} holds an unfinished fit of another model. Finish that, or choose another --out.")
    if launch.is_main:
        write_atomically(record, source.fingerprint)


def _refined(
    student: Checkpoint, source: Checkpoint, solution: Solution, settings: ConvertSettings, launch: Launch
) -> Fitted:
    text, work = solution.text, solution.workspace.folder
    # Rounding would hide whether a closed form in float32 is exact.
    dtype = torch.float32 if source.dtype.itemsize > 2 else compute_dtype([source], text.held_out[0].token_ids, launch)
    new_trainer = partial(Trainer, student, source, text, replace(METHOD, seed=settings.seed), dtype, launch)
    trainer = new_trainer()
    log.info("%s", trainer)
    diverged = False
    try:
        Loop(trainer, work, lambda metrics: None, "Refining").run()
    except Diverged:
        log.warning("The steps diverged, so the closed form is kept.")
        diverged = True
    rows = launch.from_main(read_metrics(work))
    has_improved = not diverged and rows[-1]["held_out_kl"] < rows[0]["held_out_kl"]
    # The closed form may be kept, and its count so far is of a small part of the vocabulary.
    if not has_improved and trainer.first_tokens and launch.anywhere(trainer.first_tokens.has_met_trouble):
        untrained = new_trainer().first_tokens
        assert untrained
        untrained.search()
        rows[0]["lost_first_tokens"] = untrained.lost()
    measured = {"closed form": rows[0]} | ({} if diverged else {"refined": rows[-1]})
    to_beat = rows[0]["held_out_kl"] * (_COST_OF_LOST_TOKENS if rows[0].get("lost_first_tokens") else 1)
    kept = "refined" if not diverged and rows[-1]["held_out_kl"] < to_beat else "closed form"
    final = measured[kept]
    warn_of_lost_first_tokens(final)
    results = solution.results | {
        "held_out_perplexity": {"before": final["source_perplexity"], "after": final["held_out_perplexity"]},
        "held_out_kl": {stage: metrics["held_out_kl"] for stage, metrics in measured.items()},
        "kept": kept,
        "tokens": sum(len(window.labels) for window in text.calibration) + int(rows[-1]["tokens"]),
        "lost_first_tokens": {
            when: int(metrics.get("lost_first_tokens", 0)) for when, metrics in (("before", rows[0]), ("after", final))
        },
        "layers": [{"error": final[f"layer_{n}_error"]} | found for n, found in enumerate(solution.results["layers"])],
    }
    tensors = trained_tensors(trainer.pair.student, student)
    if kept == "closed form":
        tensors = ((name, read()) for name, read in student.tensors.items())
    return Fitted(solution.config, tensors, results, text)


def calibration_bytes(converter: Converter, plan: Plan) -> int:
    """Every layer's hidden states, and its statistics."""
    width = converter.source.hidden_size
    return (
        4 * (converter.geometry.layers + 2) * width * (5 * plan.window // 4 * plan.calibration + plan.long + 3 * width)
    )
