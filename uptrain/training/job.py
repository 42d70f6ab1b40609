"""`uptrain train`."""

import os
import shlex
import shutil
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from transformers import PreTrainedConfig, PreTrainedModel

from uptrain.checkpoint.config import Geometry
from uptrain.checkpoint.loading import load_model, load_tokenizer
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import Manifest, Source, Stage, read_manifest
from uptrain.checkpoint.reader import Checkpoint, hosted_config, open_checkpoint
from uptrain.checkpoint.writer import write_checkpoint
from uptrain.data.sources import data_identity, documents
from uptrain.errors import UserError
from uptrain.families import BLOCKS, family_of
from uptrain.folders import differences, require_disk_space, require_free, staged, work_folder_of, working_on
from uptrain.progress import log
from uptrain.report.tracking import require_login, tracked_run
from uptrain.settings import SELF, TrainSettings
from uptrain.training.attention import PACKED_ATTENTION
from uptrain.training.corpus import Corpus, write_corpus
from uptrain.training.launch import join_processes
from uptrain.training.metrics import METRICS, Metrics, append_metrics, read_metrics
from uptrain.training.schedule import Schedule
from uptrain.training.state import claim_work_folder
from uptrain.training.trainer import Trainer

# A float32 weight and its two moments, in the two saves that are kept and the one being written.
_SAVED_BYTES_PER_WEIGHT = 3 * 4 * 3


@dataclass(frozen=True)
class Training:
    out: Path
    manifest: Manifest

    def __str__(self) -> str:
        stage = self.manifest.stages[-1]
        before, after = (stage.results["held_out_perplexity"][when] for when in ("before", "after"))
        command = shlex.join(
            ["uptrain", "eval", self.manifest.source.model, str(self.out), "--out", f"{self.out}-eval"]
        )
        worse = " It got worse: train again with more --tokens or a lower --learning-rate." * (after > before)
        return (
            f"{self.out} is trained on {stage.results['tokens']:,} tokens.\n"
            f"Held-out perplexity: {before:,.2f} -> {after:,.2f}.{worse}\nNext:\n  {command}"
        )


def check_inputs(settings: TrainSettings, config: PreTrainedConfig) -> Schedule:
    """Fail now for anything but the model that would fail later. Returns the schedule."""
    schedule = Schedule.of(settings, config.max_position_embeddings)
    if os.environ.get("RANK", "0") == "0":
        require_login(settings.wandb_project)
    if settings.data != SELF:
        documents(settings.data)
    return schedule


def train(settings: TrainSettings) -> Training | None:
    """Uptrain a checkpoint, or resume doing so. In a multi-process launch only the first process gets a result."""
    accelerator = join_processes()
    location = locate(settings.model)
    earlier = read_manifest(location.folder)
    checkpoint = open_checkpoint(location)
    if hosted_config(checkpoint.raw_config)[0] is not checkpoint.raw_config:
        raise UserError(f"{settings.model} is of a family without grouped heads. Run `uptrain convert` on it first.")
    source = _source_of(checkpoint, earlier, settings)
    schedule = check_inputs(settings, checkpoint.config)
    identity: dict[str, Any] = asdict(schedule) | {
        "model": checkpoint.fingerprint,
        "teacher": source and source.fingerprint,
        "data": data_identity(settings.data),
        "weights": settings.trained_weights,
        **settings.model_dump(include={"loss", "learning_rate", "seed"}),
    }
    finished = read_manifest(settings.out)
    if finished and finished.stages[-1].command == "train" and not differences(finished.stages[-1].settings, identity):
        log.info("This run has already finished.")
        return Training(settings.out, finished) if accelerator.is_main_process else None
    require_free(settings.out)
    tokenizer = load_tokenizer(checkpoint)
    work = work_folder_of(settings.out)

    with ExitStack() as stack:
        if accelerator.is_main_process:
            stack.enter_context(working_on(settings.out))
            claim_work_folder(work, identity)
        accelerator.wait_for_everyone()
        if accelerator.is_main_process and not (work / "corpus").exists():
            require_disk_space(work, _bytes_needed(checkpoint, schedule, settings))
            write_corpus(work / "corpus", settings, schedule, tokenizer, source)
        # Tokenising can take hours, and a barrier between GPUs gives up after ten minutes.
        while not (work / "corpus").exists():
            time.sleep(1)
        corpus = Corpus.open(work / "corpus")
        student = _run(checkpoint, source, corpus, schedule, settings, accelerator, work)
        accelerator.end_training()
        if not accelerator.is_main_process:
            return None

        stage = Stage(
            command="train",
            settings=identity,
            data=identity["data"],
            data_fingerprint=corpus.training.fingerprint,
            results=_results(work),
        )
        origin = (source or checkpoint).location
        manifest = Manifest(
            source=earlier.source if earlier and not source else Source(model=origin.name, revision=origin.revision),
            stages=[*(earlier.stages if earlier else []), stage],
        )
        _export(student, checkpoint, manifest, work, settings.out)
    return Training(settings.out, manifest)


def _bytes_needed(checkpoint: Checkpoint, schedule: Schedule, settings: TrainSettings) -> int:
    saved = _SAVED_BYTES_PER_WEIGHT * (schedule.steps >= settings.save_every)
    return checkpoint.size + saved * checkpoint.parameters


def _source_of(student: Checkpoint, manifest: Manifest | None, settings: TrainSettings) -> Checkpoint | None:
    """The model to learn from or to generate text with, if either is needed."""
    if settings.loss == "ce" and settings.data != SELF:
        return None
    if settings.teacher:
        source = open_checkpoint(locate(settings.teacher))
    elif manifest is None:
        raise UserError(
            f"{settings.model} has no uptrain.json to name its source. Run `uptrain convert` first, or give --teacher."
        )
    else:
        try:
            source = open_checkpoint(locate(manifest.source.model, manifest.source.revision))
        except UserError as error:
            raise UserError(f"The source model is needed; name it with --teacher. {error}") from None
    hosted_config(source.raw_config)
    same_vocabulary = load_tokenizer(source).get_vocab() == load_tokenizer(student).get_vocab()
    if not same_vocabulary or source.config.vocab_size != student.config.vocab_size:
        raise UserError(f"The teacher {source.location.name} has a different vocabulary from {settings.model}.")
    return source


def _run(
    checkpoint: Checkpoint,
    source: Checkpoint | None,
    corpus: Corpus,
    schedule: Schedule,
    settings: TrainSettings,
    accelerator: Accelerator,
    work: Path,
) -> PreTrainedModel:
    # Both stay in evaluation mode: dropout would only add noise to so short a run.
    student = load_model(checkpoint, torch.float32, accelerator.device, PACKED_ATTENTION)
    attention = family_of(checkpoint.config.model_type).attention
    trained_part = {"all": "", "blocks": f"{BLOCKS}.", "attention": f".{attention}."}[settings.trained_weights]
    for name, weight in student.named_parameters():
        weight.requires_grad_(trained_part in name)
    teacher = None
    if source and settings.loss == "distill":
        teacher = load_model(source, torch.float32, accelerator.device, PACKED_ATTENTION).requires_grad_(False)
    trainer = Trainer(student, teacher, corpus, schedule, settings, accelerator)
    log.info(
        "Training %d KV heads for %d steps of %d tokens, in %s, on %d %s process(es).",
        *(Geometry.of(checkpoint.config).kv_heads, schedule.steps, schedule.batch_tokens),
        *("bfloat16" if trainer.bfloat16 else "float32", accelerator.num_processes, accelerator.device.type),
    )
    if not accelerator.is_main_process:
        trainer.run(work, lambda metrics: None)
        return student
    with tracked_run("train", work, settings) as run:

        def report(metrics: Metrics) -> None:
            append_metrics(work, metrics)
            run.log(metrics)

        trainer.run(work, report)
    return student


def _results(work: Path) -> dict[str, Any]:
    first, *_, last = read_metrics(work)
    perplexity = {"before": first["held_out_perplexity"], "after": last["held_out_perplexity"]}
    return {"tokens": last["tokens"], "held_out_perplexity": perplexity}


def _export(student: PreTrainedModel, like: Checkpoint, manifest: Manifest, work: Path, out: Path) -> None:
    """Store the same tensors as the input did, each in its dtype."""
    weights = student.state_dict()
    # Copies, because safetensors refuses tied weights that share their memory.
    tensors = ((name, weights[name].to("cpu", read().dtype, copy=True)) for name, read in like.tensors.items())
    with staged(out, work) as folder:
        write_checkpoint(folder, like.raw_config, tensors, like.location, manifest)
        shutil.copyfile(work / METRICS, folder / METRICS)
        shutil.copytree(work / "wandb", folder / "wandb", symlinks=True)
