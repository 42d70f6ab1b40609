"""`uptrain train`."""

import json
import os
import shutil
from collections import deque
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from uptrain.checkpoint.config import has_sinks
from uptrain.checkpoint.loading import load_tokenizer
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import Manifest, Stage, read_manifest
from uptrain.checkpoint.origin import as_source, find_source, handed_on
from uptrain.checkpoint.reader import Checkpoint, hosted, hosted_config, open_checkpoint
from uptrain.checkpoint.writer import write_checkpoint
from uptrain.data.chats import ChatForm
from uptrain.data.curriculum import Curriculum
from uptrain.data.identity import with_present_identities
from uptrain.data.mixture import Mixture
from uptrain.data.packed import with_long_jumps
from uptrain.data.seen import Seen
from uptrain.data.spans import SpanCorruption
from uptrain.data.tokens import opening_ids
from uptrain.engine.first_tokens import warn_of_lost_first_tokens
from uptrain.engine.loop import Loop
from uptrain.engine.state import claim_work_folder, saves_still_to_fit
from uptrain.engine.trainer import Trainer
from uptrain.engine.weights import trained_tensors
from uptrain.errors import UserError
from uptrain.report.metrics import METRICS, Metrics, read_metrics
from uptrain.report.tracking import log_step, require_login, tracked_run
from uptrain.runtime.folders import (
    differences,
    read_json_object,
    require_disk_space,
    require_free,
    staged,
    work_folder_of,
    working_on,
)
from uptrain.runtime.hardware import fastest_float32
from uptrain.runtime.hints import command_line, unused_beside
from uptrain.runtime.launch import Launch, join_processes, leaving_at_exit
from uptrain.runtime.progress import log
from uptrain.settings import SELF, TrainSettings
from uptrain.targets.units import units_of
from uptrain.training.corpus import Corpus, corpus_bytes, require_readable, write_corpus
from uptrain.training.drilling import reach_of_drills, schedule_for, share_of_drills, with_long_steps
from uptrain.training.setup import method_of, trainer_for
from uptrain.training.stores import Stores
from uptrain.training.survey import Survey, readings_in, surveyed
from uptrain.training.together import by_main


@dataclass(frozen=True)
class Training:
    out: Path
    manifest: Manifest
    baseline: str
    """What to compare it with: its teacher, or else the model that it started from."""
    text: str
    """Some of its data, which is sure to be at hand where the test sets may not be."""
    has_windows: bool = False

    def __str__(self) -> str:
        stage = self.manifest.stages[-1]
        before, after = (stage.results["held_out_perplexity"][when] for when in ("before", "after"))
        tasks = "perplexity,kl" + ",long_perplexity,recall" * self.has_windows  # Short texts stay inside a window.
        options = ("--tasks", tasks, "--text", self.text, "--out", unused_beside(self.out, "eval"))
        command = command_line("eval", self.baseline, self.out, *options)
        weights = f"--weights {stage.settings['weights']}"
        worse = f" It got worse: train again with more --tokens, or {weights} at a lower --learning-rate." * (
            after > before
        )
        return (
            f"{self.out} is trained on {stage.results['tokens']:,} tokens.\n"
            f"Held-out perplexity: {before:,.2f} -> {after:,.2f}.{worse}\nNext:\n  {command}"
        )


def check_inputs(settings: TrainSettings, config: PreTrainedConfig) -> None:
    """Fail now for anything but the model that would fail later."""
    if os.environ.get("RANK", "0") == "0":
        require_login(settings.wandb_project)
    _check_text(settings, config)


def _check_text(settings: TrainSettings, config: PreTrainedConfig) -> None:
    schedule = schedule_for(settings, config)
    share_of_drills(settings, config)
    reach_of_drills(settings, config)
    require_readable(Mixture.of(settings.data), schedule, config, settings.out)


def require_turns(tokenizer: PreTrainedTokenizerBase, model: str) -> None:
    if not ChatForm.of(tokenizer):
        raise UserError(f"--assistant-only needs a chat template that marks turns, and {model} has none.")


@leaving_at_exit()
@fastest_float32()
def train(settings: TrainSettings, checked: bool = False) -> Training | None:
    """Uptrain a checkpoint, or resume doing so. In a multi-process launch only the first process gets a result.

    `checked` is from a caller that has run `check_inputs`.
    """
    launch = join_processes()
    job = _Job(settings, launch, checked)
    if manifest := job.finished():
        log.info("This run has already finished.")
    else:
        manifest = job.run()
    launch.wait_for(settings.out)
    if not (manifest and launch.is_main):
        return None
    baseline = (job.source or job.student).location
    name = f"{baseline.name}@{baseline.revision}" if baseline.revision else baseline.name
    return Training(settings.out, manifest, name, job.mixture.sources[0], has_sinks(job.student.config))


def is_finished(settings: TrainSettings) -> bool:
    """Whether `settings.out` holds the result of just this run, whose inputs the caller has checked."""
    return _Job(settings, join_processes(), checked=True).finished() is not None


class _Job:
    def __init__(self, settings: TrainSettings, launch: Launch, checked: bool) -> None:
        self.settings, self.launch, self.work = settings, launch, work_folder_of(settings.out)
        if not checked:  # Before any weights are fetched.
            by_main(launch, partial(require_login, settings.wandb_project))
        location = locate(settings.model)
        self.earlier = read_manifest(location.folder)
        self.student = open_checkpoint(location)
        if hosted_config(self.student.raw_config)[0] is not self.student.raw_config:
            raise UserError(
                f"{settings.model} is of a family without grouped heads. Run `uptrain convert` on it first."
            )
        units_of(self.student.config)
        self.seen_before = Seen.by(location.folder)
        self.tokenizer = load_tokenizer(self.student)
        if settings.assistant_only:
            require_turns(self.tokenizer, settings.model)
        self.mixture = Mixture.of(settings.data)
        self.stores = Stores(self.work, self.mixture, self.tokenizer)
        self.source = self._source() if settings.loss == "distill" or SELF in self.mixture.sources else None
        config = self.student.config
        if not checked:
            by_main(launch, partial(_check_text, settings, config))
        begun = by_main(launch, self._record_of_begun_run)
        if self.earlier and self.earlier.is_fitted and (begun or {}).get("weights") in (None, "adapters"):
            self.settings = settings = settings.after_a_fit()
            if settings.learning_rate and not settings.weights and settings.loss == "distill":
                log.warning("This --learning-rate is for whole blocks. For a rate of adapters, add --weights adapters.")
        survey = begun.get("survey") if begun else by_main(launch, self._survey)
        self.readings = readings_in(survey, self.mixture)
        self.schedule = schedule_for(settings, config, max(each.chat_tokens for each in self.readings))
        began_before_drills = begun and begun.get("drills") is None  # A run of release 0.1.0 goes on as it began.
        drills = None if began_before_drills and not settings.drills else share_of_drills(settings, config)
        self.reach = reach = reach_of_drills(settings, config, self.earlier)
        self.curriculum = Curriculum(self.tokenizer, drills, reach, settings.seed) if drills else None
        self.schedule = with_long_steps(self.schedule, settings, config, self.earlier) if drills else self.schedule
        self.identity: dict[str, Any] = asdict(self.schedule) | {
            "model": self.student.fingerprint,
            "teacher": self.source and self.source.fingerprint,
            "data": self.mixture.identity(),
            "mixture": list(self.mixture.weights.values()) if len(self.mixture.sources) > 1 else None,
            "survey": survey,
            "assistant_only": settings.assistant_only or None,
            "weights": settings.trained_weights,
            "lora_rank": settings.lora_rank if settings.has_low_rank else None,
            "drills": drills,
            "context": reach if drills else None,
            **settings.model_dump(include={"loss", "learning_rate", "target_kl", "seed"}),
        }

    def finished(self) -> Manifest | None:
        manifest = read_manifest(self.settings.out)
        if not manifest or manifest.stages[-1].command != "train":
            return None
        recorded = manifest.stages[-1].settings
        if differences(recorded, self.identity):
            recorded = json.loads(self._upgraded(json.dumps(recorded)))
        return None if differences(recorded, self.identity) else manifest

    def run(self) -> Manifest | None:
        require_free(self.settings.out)
        with ExitStack() as locked:
            if self.launch.is_main:
                locked.enter_context(working_on(self.settings.out, "train"))
                claim_work_folder(self.work, self.identity, self._upgraded)
                self.stores.set_aside_if_damaged()
            self.launch.wait_for(self.work)
            corpus = self._corpus()
            streaming = locked.enter_context(ExitStack())
            if self.launch.is_main:  # Before the models are loaded, since it may find that the hub is away.
                streaming.enter_context(corpus.streaming(self.tokenizer, self.settings.assistant_only))
            teacher = hosted(self.source) if self.source and self.settings.loss == "distill" else None
            method = method_of(
                self.settings, self.student.config, bool(self.curriculum), self._is_taught_by_its_source()
            )
            trainer = trainer_for(self.settings, method, self.student, teacher, corpus, self.launch)
            if not self.launch.is_main:
                Loop(trainer, self.work, lambda metrics: None, has_text=corpus.is_ready).run()
                deque(trained_tensors(trainer.pair.student, self.student) if self.launch.mesh else [], maxlen=0)
                return None
            self._require_room_to_save(trainer)
            lineage = self.earlier.lineage if self.earlier else None
            with streaming, tracked_run("train", self.work, self._settings_without_paths(), lineage) as run:
                loop = Loop(trainer, self.work, partial(log_step, run), has_text=corpus.is_ready)
                loop.run()
            metrics = read_metrics(self.work)
            warn_of_lost_first_tokens(metrics[-1])
            if loop.is_close_enough(metrics[-1]):
                log.info("That meets --target-kl, so training stops here.")
            elif target := self.settings.target_kl:
                log.warning("The budget ran out before the held-out KL fell to %g with no first token lost.", target)
            return self._export(trainer, corpus, _results(metrics))

    def _is_taught_by_its_source(self) -> bool:
        """The manifest's own `source` is the last teacher, whichever that was."""
        converted = (
            [each.settings.get("model") for each in self.earlier.stages if each.command == "convert"]
            if self.earlier
            else []
        )
        return self.source is not None and self.source.fingerprint in converted

    def _record_of_begun_run(self) -> dict[str, Any] | None:
        """What the steps that are saved, or the result that is written, were made with."""
        if any(self.work.glob("step-*")) and (record := self.work / "run.json").exists():
            return read_json_object(record)
        manifest = read_manifest(self.settings.out)
        return manifest.stages[-1].settings if manifest else None

    def _survey(self) -> Survey:
        """Before the first save, a new commit on the hub must not cost the tokens that are stored."""
        recorded = read_json_object(self.work / "run.json") if (self.work / "corpus").exists() else {}
        is_same = (recorded.get("data"), recorded.get("model")) == (self.mixture.identity(), self.student.fingerprint)
        return (is_same and recorded.get("survey")) or surveyed(self.mixture, self.tokenizer)

    def _upgraded(self, record: str) -> str:
        return with_present_identities(record, self.mixture.sources, filter(None, [self.student, self.source]))

    def _settings_without_paths(self) -> TrainSettings:
        """For W&B, whose files go into the checkpoint."""
        names = {"model": self.student.location.public_name, "out": Path(self.settings.out.name)}
        names |= {"teacher": self.source and self.source.location.public_name, "data": self.identity["data"]}
        return self.settings.model_copy(update=names)

    def _source(self) -> Checkpoint:
        """The model to learn from, or to generate text with."""
        settings = self.settings
        if settings.teacher:
            source = open_checkpoint(locate(settings.teacher))
            if self.earlier and self.earlier.source.fingerprint not in (None, source.fingerprint):
                log.warning("The teacher %s differs from the source of %s.", settings.teacher, settings.model)
        elif self.earlier is None:
            raise UserError(
                f"{settings.model} has no uptrain.json to name its source. "
                "Run `uptrain convert` first, or give --teacher."
            )
        else:
            try:
                source = find_source(self.earlier.source, self.student.location.folder)
            except UserError as error:
                raise UserError(f"The source model is needed; name it with --teacher. {error}") from None
        hosted_config(source.raw_config)
        same_vocabulary = load_tokenizer(source).get_vocab() == self.tokenizer.get_vocab()
        if not same_vocabulary or source.config.vocab_size != self.student.config.vocab_size:
            raise UserError(f"The teacher {source.location.name} has a different vocabulary from {settings.model}.")
        return source

    def _corpus(self) -> Corpus:
        folder, seed = self.work / "corpus", self.settings.seed
        if self.launch.is_main and not folder.exists():
            require_disk_space(self.work, self.student.size + corpus_bytes(self.mixture, self.schedule))
            text = self.mixture, self.schedule, seed, self.tokenizer, self.source, self.curriculum, self.readings
            self.stores.write(lambda new: write_corpus(new, *text, self.settings.assistant_only))
        self.launch.wait_for(folder)
        config = self.student.config
        corpus = Corpus(
            folder,
            self.mixture,
            self.schedule,
            seed,
            corruption=SpanCorruption(self.tokenizer, config) if config.is_encoder_decoder else None,
            opening=opening_ids(self.tokenizer),
            curriculum=self.curriculum,
            readings=self.readings,
            launch=self.launch,
            before_discarding=self.stores.note_text,
        )
        if has_sinks(config):
            corpus.held_out = [*with_long_jumps(corpus.held_out, self.reach, seed)]
        return corpus

    def _require_room_to_save(self, trainer: Trainer) -> None:
        saves_moments = self.schedule.steps > self.settings.save_every or bool(self.settings.target_kl)
        size = sum(each.numel() * each.element_size() for each in trainer.optimizer.state(saves_moments).values())
        saves = min(saves_still_to_fit(self.work), -(-self.schedule.steps // self.settings.save_every))
        require_disk_space(self.work, size * saves + self.student.size)

    def _export(self, trainer: Trainer, corpus: Corpus, results: dict[str, Any]) -> Manifest:
        stage = Stage(
            command="train",
            settings=self.identity,
            data=self.identity["data"],
            data_fingerprint=corpus.fingerprint,
            results=results,
        )
        earlier, student = self.earlier, self.student
        if earlier and not self.source:
            origin = handed_on(earlier.source, student.location.folder)
        else:
            origin = as_source(self.source or student)
        manifest = Manifest(source=origin, stages=[*(earlier.stages if earlier else []), stage])
        with staged(self.settings.out, self.work) as folder:
            tensors = trained_tensors(trainer.pair.student, student)
            write_checkpoint(folder, student.raw_config, tensors, student, manifest)
            (self.seen_before | self.stores.seen()).write_into(folder)
            shutil.copyfile(self.work / METRICS, folder / METRICS)
            shutil.copytree(self.work / "wandb", folder / "wandb", symlinks=True)
        return manifest


def _results(rows: list[Metrics]) -> dict[str, Any]:
    first, last = rows[0], rows[-1]
    # Of the steps alone, which is what adds up over resumed runs.
    seconds = sum((row["tokens"] - before["tokens"]) / row["tokens_per_second"] for before, row in pairwise(rows))
    measured = [name for name in ("held_out_perplexity", "held_out_kl", "lost_first_tokens") if name in first]
    changes = {name: {"before": first[name], "after": last[name]} for name in measured}
    return {"tokens": last["tokens"], "seconds": round(seconds)} | changes
