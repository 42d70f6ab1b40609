"""`uptrain run`: convert, uptrain and compare, skipping what is already done."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from uptrain import convert, evaluation, training
from uptrain.checkpoint.config import parse_config
from uptrain.checkpoint.loading import load_tokenizer
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import read_manifest, read_versioned
from uptrain.checkpoint.origin import as_source
from uptrain.checkpoint.reader import Checkpoint, hosted_config, open_checkpoint, read_config
from uptrain.checkpoint.rounding import require_roundable
from uptrain.checkpoint.sizing import Size
from uptrain.data.identity import SHORT_FINGERPRINT, data_identity, with_present_identities
from uptrain.data.mixture import Mixture
from uptrain.errors import UserError
from uptrain.evaluation import sets
from uptrain.recipe import STAGES, Recipe, validated
from uptrain.report.results import RESULTS, Results
from uptrain.runtime.digests import file_digest
from uptrain.runtime.folders import (
    differences,
    is_occupied,
    require_free,
    require_idle,
    work_folder_of,
    working_on,
    write_atomically,
)
from uptrain.runtime.hardware import release_memory
from uptrain.runtime.progress import log
from uptrain.settings import ConvertSettings, EvalSettings, Settings, TrainSettings
from uptrain.settings.training import Cluster
from uptrain.targets import Target
from uptrain.targets.choice import chosen
from uptrain.training.drilling import asked_context
from uptrain.training.rehearsal import Rehearsal, configs_of, rehearse

RECORD = "uptrain-run.json"
FORMAT_VERSION = 2
# These change where or how fast a stage runs, but its result only by rounding. A suite's options count one by one.
_INCIDENTAL = {
    *("out", "wandb_project", "batch_size", "cache_dir", "suite", "unsafe_no_sandbox", "gpus_per_model"),
    *("save_every", "micro_batch_tokens", "activation_checkpointing", "precision", "compile"),
}
# These count by what they lead to.
_PATHS = {"model", "models", "teacher", "calibration", "data", "text", "data_dir", "prompts"}


class _Record(BaseModel):
    format_version: int = FORMAT_VERSION
    stages: dict[str, dict[str, Any]] = {}
    """By output folder, what each stage was started with."""
    outputs: dict[str, str] = {}
    """A digest of what each finished stage wrote, since another command can fill the same folder."""


@dataclass(frozen=True)
class _Stage:
    settings: Settings
    out: Path
    models: list[str]
    texts: list[str]
    other_inputs: dict[str, object]
    work: Callable[[], object]
    says_it_is_done: Callable[[], bool]
    """Asks the output's own record. That is for one that `run` didn't see finish, such as a launch on many GPUs."""

    def inputs(self) -> dict[str, Any]:
        models = [_opened(model).fingerprint[:SHORT_FINGERPRINT] for model in self.models]
        return {"the input": models, "the text": "\n".join(map(data_identity, self.texts)) or None} | self.other_inputs


def run(recipe: Recipe, **flags: Any) -> Results:
    """Run a recipe's three stages. A flag overrides the setting of that name in each stage that has one."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("`run` takes one process. Launch `convert`, `train` and `eval` one by one, each with --recipe.")
    recipe, conversion, uptraining, comparison = _settings_of(recipe, flags)
    assert conversion.out
    file = recipe.root / RECORD
    record = read_versioned(file, _Record) if file.exists() else _Record()
    for out in (conversion.out, uptraining.out, comparison.out):
        if out.name not in record.stages:
            require_free(out)
    labels = None if "models" in recipe.section("eval") else ["original", "converted", "uptrained"]
    stages = _checked_stages(conversion, uptraining, comparison, labels)
    with working_on(recipe.root / "run"):
        if record.format_version == 1:
            record = _upgraded(record, stages)
        as_source(_opened(conversion.model))  # If it has moved, this is how training finds its teacher again.
        for stage in stages:
            _bring_up_to_date(stage, record, file)
    return Results.read(comparison.out)


def dry_run(recipe: Recipe, command: str = "run", **flags: Any) -> Rehearsal | None:
    """Rehearse the training that `run` or `train` would do. In a multi-process launch only the first process does."""
    cluster = validated(Cluster, {key: flags.pop(key) for key in Cluster.model_fields if key in flags}, "train")
    if os.environ.get("RANK", "0") != "0":
        return None
    if command == "run":
        _, conversion, uptraining, _ = _settings_of(recipe, flags)
    else:
        uptraining = recipe.settings(TrainSettings, {"out": recipe.root} | flags)
        is_named = "model" in flags or "model" in recipe.section("train")
        if is_named or is_occupied(Path(uptraining.model).expanduser()):
            earlier = read_manifest(locate(uptraining.model).folder)
            uptraining = _after(uptraining, bool(earlier and earlier.is_fitted), asked_context(uptraining, earlier))
            return rehearse(uptraining, cluster, *configs_of(uptraining))
        conversion = recipe.settings(ConvertSettings)
    source = read_config(locate(conversion.model))
    _, converter = chosen(conversion, hosted_config(source)[0])
    teacher = read_config(locate(uptraining.teacher)) if uptraining.teacher else source
    uptraining = _after(uptraining, conversion.method == "fit", conversion.context)
    return rehearse(uptraining, cluster, converter.config(), teacher)


def _after(uptraining: TrainSettings, is_fitted: bool, context: int | None) -> TrainSettings:
    """With the defaults that a real run would take from its checkpoint's record."""
    uptraining = uptraining.model_copy(update={"context": uptraining.context or context})
    return uptraining.after_a_fit() if is_fitted else uptraining


def _settings_of(recipe: Recipe, flags: dict[str, Any]) -> tuple[Recipe, ConvertSettings, TrainSettings, EvalSettings]:
    if not recipe.content and not flags:
        raise UserError("Name a recipe, as in `uptrain run demo`, or put one in ./uptrain.yaml.")
    if unknown := flags.keys() - {key for schema in STAGES.values() for key in schema.model_fields}:
        raise UserError(f"Unknown setting {min(unknown)}.")
    recipe = recipe.with_places(flags.pop("model", None), flags.pop("out", None))

    def settings_for[S: Settings](schema: type[S]) -> S:
        return recipe.settings(schema, {key: value for key, value in flags.items() if key in schema.model_fields})

    return recipe, settings_for(ConvertSettings), settings_for(TrainSettings), settings_for(EvalSettings)


def _checked_stages(
    conversion: ConvertSettings, uptraining: TrainSettings, comparison: EvalSettings, labels: list[str] | None
) -> list[_Stage]:
    target, converter = convert.check_inputs(conversion, locate(conversion.model))
    training.check_inputs(uptraining, parse_config(converter.config()))
    test_sets, mixture = evaluation.check_inputs(comparison), Mixture.of(uptraining.data)
    if uptraining.assistant_only:
        training.require_turns(load_tokenizer(_opened(conversion.model)), conversion.model)
    if labels:  # The models to compare are this run's own.
        for name, config, kinds in (
            (conversion.model, converter.raw, comparison.round_first),
            (str(target), converter.config(), comparison.round_others),
        ):
            for kind in kinds:
                require_roundable(name, Size.of(config), converter.source.is_encoder_decoder, kind)
        if (comparison.context or 0) > converter.context:
            raise UserError(f"eval's --context is more than the models' context of {converter.context} tokens.")
    assert conversion.out
    return [
        _Stage(
            conversion,
            conversion.out,
            models=[conversion.model],
            texts=list(filter(None, [conversion.calibration])),
            other_inputs={},
            work=lambda: _report(convert.convert(conversion, (target, converter))),
            says_it_is_done=lambda: _is_converted(conversion, target),
        ),
        _Stage(
            uptraining,
            uptraining.out,
            models=[uptraining.model],
            texts=mixture.sources,
            other_inputs={
                "the mixture": list(mixture.weights.values()),
                "the teacher": uptraining.teacher and _opened(uptraining.teacher).fingerprint[:SHORT_FINGERPRINT],
            },
            work=lambda: training.train(uptraining, checked=True),
            says_it_is_done=lambda: training.is_finished(uptraining),
        ),
        _Stage(
            comparison,
            comparison.out,
            models=comparison.models,
            texts=list(filter(None, [comparison.text])),
            other_inputs={
                "the test sets": comparison.data_dir and sets.identity_of(comparison.data_dir),
                "the prompts": comparison.prompts and file_digest(comparison.prompts).hex(),
            },
            work=lambda: evaluation.evaluate(comparison, labels, gate_last_only=True, checked=test_sets),
            says_it_is_done=lambda: _is_evaluated(comparison),
        ),
    ]


def _bring_up_to_date(stage: _Stage, record: _Record, file: Path) -> None:
    out = stage.out
    require_idle(out)
    identity = stage.settings.model_dump(mode="json", exclude=_INCIDENTAL | _PATHS) | stage.inputs()
    written = record.outputs.get(out.name)
    if changed := _changes(record.stages.get(out.name, identity), identity, stage.settings):
        log.warning("%s is out of date: %s.", out, "; ".join(changed))
        _set_aside(out)
        _set_aside(work_folder_of(out))
    elif is_occupied(out) and not (written == _digest_of(out) if written else stage.says_it_is_done()):
        log.warning("%s holds something else than this recipe makes.", out)
        _set_aside(out)
    record.stages[out.name] = identity
    if is_occupied(out):
        log.info("%s is up to date, so that stage is skipped.", out)
    else:
        record.outputs.pop(out.name, None)
        write_atomically(file, record.model_dump_json(indent=2))
        stage.work()
        release_memory()  # The next stage sizes its work by what is free.
    record.outputs[out.name] = _digest_of(out)
    write_atomically(file, record.model_dump_json(indent=2))


def _changes(recorded: dict[str, Any], now: dict[str, Any], settings: Settings) -> list[str]:
    """A setting that is newer than the record had its default then."""
    defaults = {key: field.default for key, field in type(settings).model_fields.items()}
    return differences(defaults | recorded, now)


def _opened(model: str) -> Checkpoint:
    return open_checkpoint(locate(model))


def _digest_of(out: Path) -> str:
    """Not of the config or the chat template, which people edit, and which shouldn't cost them the training."""
    files = [*sorted(out.glob("*.safetensors")), *out.glob(RESULTS)]
    return hashlib.sha256(b"".join(map(file_digest, files))).hexdigest()


def _is_converted(settings: ConvertSettings, target: Target) -> bool:
    assert settings.out
    if not (manifest := read_manifest(settings.out)):
        return False
    source, last = _opened(settings.model), manifest.stages[-1]
    wanted, recorded = convert.stage_of(settings, target, source).settings, last.settings
    if "model" not in recorded and manifest.source.model == source.location.public_name:  # All that version 1 says.
        data = last.data and with_present_identities(last.data, filter(None, [settings.calibration]))
        recorded = recorded | {"model": source.fingerprint, "calibration": data}
    return last.command == "convert" and not _changes(recorded, wanted, settings)


def _is_evaluated(settings: EvalSettings) -> bool:
    if not (settings.out / RESULTS).exists():
        return False
    results, models = Results.read(settings.out), list(map(_opened, settings.models))
    scored = with_present_identities(
        " ".join(model.fingerprint for model in results.models if not model.rounding), [], models
    )
    wanted = settings.model_dump(mode="json", exclude=_INCIDENTAL | {"models"})
    same_models = scored.split() == [model.fingerprint for model in models]
    return same_models and not _changes(results.settings, wanted, settings)


def _upgraded(record: _Record, stages: list[_Stage]) -> _Record:
    """Version 1 had other names for models and text, and no other inputs. The outputs' own records check those."""
    unwritten = {str(stage.out) for stage in stages if not is_occupied(stage.out)}
    models = {model for stage in stages for model in stage.models} - unwritten
    texts = {text for stage in stages for text in stage.texts}
    record = _Record.model_validate_json(with_present_identities(record.model_dump_json(), texts, map(_opened, models)))
    for stage in stages:
        if stage.out.name in record.stages:
            record.stages[stage.out.name] |= stage.other_inputs
    return _Record(stages=record.stages)


def _set_aside(folder: Path) -> None:
    """Earlier results may have cost days, so they are moved and never deleted."""
    if is_occupied(folder):
        names = (folder.with_name(f"{folder.name}.old-{number}") for number in count(1))
        log.warning("Kept it as %s.", folder.rename(next(name for name in names if not name.exists())))


def _report(conversion: convert.Conversion | None) -> None:
    if conversion:
        log.info("%s", conversion.summary())
