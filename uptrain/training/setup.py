"""From `train`'s settings to the engine's."""

from collections.abc import Iterator
from dataclasses import fields, replace

import torch
from transformers import PreTrainedConfig

from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import read_manifest
from uptrain.checkpoint.origin import find_source
from uptrain.checkpoint.reader import Checkpoint, hosted, open_checkpoint
from uptrain.checkpoint.servers import has_two_rope_regimes
from uptrain.engine.method import REFINING, Method
from uptrain.engine.precision import compute_dtype, require_bfloat16
from uptrain.engine.trainer import Trainer
from uptrain.errors import UserError
from uptrain.runtime.launch import Launch
from uptrain.runtime.progress import log
from uptrain.settings import TrainSettings
from uptrain.settings.training import STEPS_PER_LONG_STEP
from uptrain.training.corpus import Corpus


def trainer_for(
    settings: TrainSettings,
    method: Method,
    student: Checkpoint,
    teacher: Checkpoint | None,
    corpus: Corpus,
    launch: Launch,
) -> Trainer:
    if settings.precision == "bfloat16":
        require_bfloat16(launch)
    if settings.precision == "auto":
        sources = [teacher] if teacher else _source_of(student, settings)
        dtype = compute_dtype(sources, corpus.held_out[0].token_ids, launch)
    else:
        dtype = getattr(torch, settings.precision)
    # A GPU would spend a long run waiting for the disk, and reading from it can't be compiled.
    method = replace(method, streams=method.streams and launch.device.type == "cpu" and not method.compile)
    trainer = Trainer(student, teacher, corpus, method, dtype, launch)
    log.info("%s", trainer)
    if (schedule := corpus.schedule).joined:
        log.info(
            "Every %dth step has sequences of %s tokens. They reach at most --context and --batch-tokens.",
            *(STEPS_PER_LONG_STEP, f"{schedule.joined * schedule.seq_len:,}"),
        )
    if settings.context and not method.guards_first_tokens:
        log.warning("Without drills, only --seq-len sets how far training reaches, and --context doesn't.")
    if (idle := launch.processes - corpus.schedule.sequences_per_step) > 0:
        log.warning("%d processes have no sequence to work on. Raise --batch-tokens, or launch fewer.", idle)
    return trainer


def method_of(settings: TrainSettings, config: PreTrainedConfig, has_drills: bool, has_own_source: bool) -> Method:
    """Another teacher's hidden states mean nothing to the student."""
    usual = REFINING if settings.weights == "adapters" else Method(settings.trained_weights)
    same = settings.model_dump(include={field.name for field in fields(Method)}, exclude_none=True)
    if has_two_rope_regimes(getattr(config, "rope_parameters", None)):
        same["micro_batch_tokens"] = 1  # One sequence, since a call's furthest position picks the frequencies for all.
    return replace(usual, guards_first_tokens=has_drills, layer_weight=usual.layer_weight * has_own_source, **same)


def _source_of(student: Checkpoint, settings: TrainSettings) -> Iterator[Checkpoint]:
    """Opened on demand, since without distillation nothing but the choice of precision needs it."""
    folder = student.location.folder
    try:
        if settings.teacher:
            yield hosted(open_checkpoint(locate(settings.teacher)))
        else:
            yield hosted(find_source(manifest.source, folder)) if (manifest := read_manifest(folder)) else student
    except UserError as error:
        log.warning("The precision is judged by %s itself; --precision sets it. %s", settings.model, error)
        yield student
