"""From `train`'s settings to the engine's."""

from collections.abc import Iterator
from dataclasses import fields

import torch

from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import read_manifest
from uptrain.checkpoint.origin import find_source
from uptrain.checkpoint.reader import Checkpoint, hosted, open_checkpoint
from uptrain.engine.method import Method
from uptrain.engine.precision import compute_dtype, require_bfloat16
from uptrain.engine.trainer import Trainer
from uptrain.errors import UserError
from uptrain.runtime.launch import Launch
from uptrain.runtime.progress import log
from uptrain.settings import TrainSettings
from uptrain.training.corpus import Corpus


def trainer_for(
    settings: TrainSettings,
    student: Checkpoint,
    teacher: Checkpoint | None,
    corpus: Corpus,
    has_drills: bool,
    launch: Launch,
) -> Trainer:
    if settings.precision == "bfloat16":
        require_bfloat16(launch)
    if settings.precision == "auto":
        sources = [teacher] if teacher else _source_of(student, settings)
        dtype = compute_dtype(sources, corpus.held_out[0].token_ids, launch)
    else:
        dtype = getattr(torch, settings.precision)
    trainer = Trainer(student, teacher, corpus, method_of(settings, has_drills), dtype, launch)
    log.info("%s", trainer)
    if (idle := launch.processes - corpus.schedule.sequences_per_step) > 0:
        log.warning("%d processes have no sequence to work on. Raise --batch-tokens, or launch fewer.", idle)
    return trainer


def method_of(settings: TrainSettings, has_drills: bool) -> Method:
    same = settings.model_dump(include={field.name for field in fields(Method)} - {"weights"})
    return Method(settings.trained_weights, guards_first_tokens=has_drills, **same)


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
