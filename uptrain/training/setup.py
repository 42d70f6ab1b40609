"""From `train`'s settings to the engine's."""

from dataclasses import fields

from uptrain.checkpoint.reader import Checkpoint
from uptrain.engine.method import Method
from uptrain.engine.precision import compute_dtype
from uptrain.engine.trainer import Trainer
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
    dtype = compute_dtype([student, *filter(None, [teacher])], corpus.held_out[0].token_ids, launch)
    trainer = Trainer(student, teacher, corpus, method_of(settings, has_drills), dtype, launch)
    log.info("%s", trainer)
    if (idle := launch.processes - corpus.schedule.sequences_per_step) > 0:
        log.warning("%d processes have no sequence to work on. Raise --batch-tokens, or launch fewer.", idle)
    return trainer


def method_of(settings: TrainSettings, has_drills: bool) -> Method:
    same = settings.model_dump(include={field.name for field in fields(Method)} - {"weights"})
    return Method(settings.trained_weights, guards_first_tokens=has_drills, **same)
