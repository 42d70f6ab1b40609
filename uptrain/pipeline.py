"""`uptrain run`: convert, uptrain and compare, skipping what is already done."""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from uptrain import convert, evaluation, training
from uptrain.checkpoint.config import parse_config
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import read_versioned
from uptrain.checkpoint.reader import open_checkpoint
from uptrain.data.mixture import Mixture
from uptrain.errors import UserError
from uptrain.recipe import STAGES, Recipe
from uptrain.report.results import Results
from uptrain.runtime.folders import differences, is_occupied, require_free, work_folder_of, working_on, write_atomically
from uptrain.runtime.progress import log
from uptrain.settings import ConvertSettings, EvalSettings, Settings, TrainSettings

S = TypeVar("S", bound=Settings)

RECORD = "uptrain-run.json"
# These change where or how fast a stage runs, but not its result.
_INCIDENTAL = {
    *("model", "models", "out", "wandb_project", "batch_size", "cache_dir"),
    *("save_every", "micro_batch_tokens", "activation_checkpointing", "compile"),
}


class _Record(BaseModel):
    format_version: int = 1
    stages: dict[str, dict[str, Any]] = {}
    """By output folder, what each stage was started with. A folder appears whole, so if it exists it is done."""


def run(recipe: Recipe, **flags: Any) -> Results:
    """Run a recipe's three stages. A flag overrides the setting of that name in each stage that has one."""
    if not recipe.content and not flags:
        raise UserError("Name a recipe, as in `uptrain run demo`, or put one in ./uptrain.yaml.")
    if unknown := flags.keys() - {key for schema in STAGES.values() for key in schema.model_fields}:
        raise UserError(f"Unknown setting {min(unknown)}.")
    recipe = recipe.with_places(flags.pop("model", None), flags.pop("out", None))

    def settings_for(schema: type[S]) -> S:
        return recipe.settings(schema, {key: value for key, value in flags.items() if key in schema.model_fields})

    conversion, uptraining = settings_for(ConvertSettings), settings_for(TrainSettings)
    comparison = settings_for(EvalSettings)
    assert conversion.out
    file = recipe.root / RECORD
    record = read_versioned(file, _Record) if file.exists() else _Record()
    for out in (conversion.out, uptraining.out, comparison.out):
        if out.name not in record.stages:
            require_free(out)
    _, converter = convert.check_inputs(conversion, locate(conversion.model))
    training.check_inputs(uptraining, parse_config(converter.config()))
    evaluation.check_inputs(comparison)

    def stage(settings: Settings, out: Path, models: list[str], text: str | None, work: Callable[[], object]) -> None:
        identity = settings.model_dump(mode="json", exclude=_INCIDENTAL) | {
            "the input": [open_checkpoint(locate(model)).fingerprint[:16] for model in models],
            "the text": text and Mixture.of(text).identity(),
        }
        # A setting that is newer than the record had its default then.
        defaults = {key: field.default for key, field in type(settings).model_fields.items()}
        if changed := differences(defaults | record.stages.get(out.name, identity), identity):
            log.warning("%s is out of date: %s.", out, "; ".join(changed))
            _set_aside(out)
        record.stages[out.name] = identity
        write_atomically(file, record.model_dump_json(indent=2))
        if is_occupied(out):
            log.info("%s is up to date, so that stage is skipped.", out)
        else:
            work()

    labels = None if "models" in recipe.section("eval") else ["original", "converted", "uptrained"]
    with working_on(recipe.root / "run"):
        stage(
            conversion,
            conversion.out,
            [conversion.model],
            conversion.calibration,
            lambda: log.info("%s", convert.convert(conversion).summary()),
        )
        stage(uptraining, uptraining.out, [uptraining.model], uptraining.data, lambda: training.train(uptraining))
        stage(
            comparison,
            comparison.out,
            comparison.models,
            comparison.text,
            lambda: evaluation.evaluate(comparison, labels, gate_last_only=True),
        )
    return Results.read(comparison.out)


def _set_aside(out: Path) -> None:
    """Earlier results may have cost days, so they are moved and never deleted."""
    for folder in (out, work_folder_of(out)):
        if is_occupied(folder):
            names = (folder.with_name(f"{folder.name}.old-{number}") for number in count(1))
            log.warning("Kept it as %s.", folder.rename(next(name for name in names if not name.exists())))
