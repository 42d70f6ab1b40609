"""Recipes: every stage's settings in one YAML file, which flags override."""

import difflib
import reprlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from uptrain.errors import UserError
from uptrain.settings import (
    BenchSettings,
    ConvertSettings,
    EvalSettings,
    ExportSettings,
    PlanSettings,
    Settings,
    SweepSettings,
    TrainSettings,
)
from uptrain.settings.evaluation import SUITE_KEYS
from uptrain.settings.yaml_files import DEFAULT_RECIPE, NO_RECIPE, find_yaml, read_yaml, shipped, without_blanks

STAGES: dict[str, type[Settings]] = {"convert": ConvertSettings, "train": TrainSettings, "eval": EvalSettings}
COMMANDS: dict[str, type[Settings]] = {
    "plan": PlanSettings,
    "sweep": SweepSettings,
    **STAGES,
    "bench": BenchSettings,
    "export": ExportSettings,
}
# The stages' folders under a recipe's `out`.
OUTPUTS = {"sweep": "sweep", "convert": "converted", "train": "uptrained", "eval": "eval"}

_SHARED_KEYS = ("model", "out", "seed", "wandb_project")
# A flag also cancels the recipe's keys that would contradict it.
_CANCELS = {"suite": list(SUITE_KEYS), "fraction": ["tokens"], "pretrain_tokens": ["tokens"]}
_CANCELS |= {
    "cache": ["groups", "widen", "latent", "rope_dim", "window", "windowed_layers", "method"],
    "latent": ["cache", "groups", "widen", "window", "windowed_layers", "method"],
    "groups": ["cache", "latent", "rope_dim"],
    "window": ["cache", "latent", "rope_dim", "method"],
}
_CALIBRATION_KEYS = ("calibration", "effort", "context", "server")
_FIT_KEYS = ["calibration", "widen", "effort", "context", "window", "windowed_layers"]


@dataclass(frozen=True)
class Recipe:
    content: dict[str, Any] = field(default_factory=dict)
    name: str = "uptrain"

    def settings[S: Settings](self, schema: type[S], flags: dict[str, Any] | None = None) -> S:
        """One stage's settings. Flags beat the stage's section, which beats the shared keys."""
        flags = flags or {}
        stage = next(name for name, known in COMMANDS.items() if known is schema)
        values = self._implied(stage) | self.section(stage)
        cancelled = [key for flag in flags for key in _CANCELS.get(flag, [])]
        cancelled += _FIT_KEYS if flags.get("method", "fit") != "fit" else []
        cancelled += ["method"] if "calibration" in flags else []
        values = {key: value for key, value in values.items() if key not in cancelled} | flags
        if stage in ("plan", "sweep", "convert") and "model" not in values and Path("config.json").is_file():
            values["model"] = "."
        return validated(schema, values, stage)

    @property
    def root(self) -> Path:
        return Path(str(self.content.get("out") or f"runs/{self.name}")).expanduser()

    def section(self, stage: str) -> dict[str, Any]:
        return without_blanks(self.content.get(stage) or {})

    def with_places(self, model: str | Path | None, out: str | Path | None) -> Recipe:
        """The same recipe for another source model, or writing everything under another folder."""
        content = self.content | {"out": out or self.root} | ({"model": model} if model else {})
        for stage in STAGES:
            replaced = ["out"] * bool(out) + ["model"] * bool(model and stage == "convert")
            content[stage] = {key: value for key, value in self.section(stage).items() if key not in replaced}
        return Recipe(content, self.name)

    def _implied(self, stage: str) -> dict[str, Any]:
        """What the shared keys say about a stage, including where the stages before it write."""
        if not self.content:
            return {}
        converted, uptrained = (
            self.section(name).get("out", self.root / OUTPUTS[name]) for name in ("convert", "train")
        )
        source = self.section("convert").get("model", self.content.get("model"))
        inputs = {
            "plan": {"model": source},
            "sweep": {key: value for key, value in self.section("convert").items() if key in _CALIBRATION_KEYS}
            | {"model": source},
            "convert": {"model": source},
            "train": {"model": converted},
            "eval": {"models": [model for model in (source, converted, uptrained) if model]},
            "export": {"model": uptrained},
            "bench": {"models": [model for model in (source, converted) if model]},
        }
        values = self.content | inputs[stage] | {"out": self.root / OUTPUTS.get(stage, "")}
        return {
            key: value for key, value in values.items() if key in COMMANDS[stage].model_fields and value is not None
        }


def validated[S: Settings](schema: type[S], values: dict[str, Any], stage: str) -> S:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise UserError("; ".join(_describe(problem, stage) for problem in error.errors()) + ".") from None


def load_recipe(name: str | Path | None = None) -> Recipe:
    """A recipe file, or a shipped recipe by name. With neither, ./uptrain.yaml if there is one."""
    if name == NO_RECIPE or (name is None and not DEFAULT_RECIPE.is_file()):
        return Recipe()
    path = find_yaml(str(name or DEFAULT_RECIPE), "recipe", shipped_recipes())
    content = read_yaml(path)
    _check_keys(content, [*_SHARED_KEYS, *COMMANDS], str(path))
    for stage, schema in COMMANDS.items():
        _check_keys(content.get(stage) or {}, list(schema.model_fields), f"the {stage} section of {path}")
    if not isinstance(content.get("out") or "", str):
        raise UserError(f"out in {path} must be one folder's name.")
    return Recipe(content, path.stem)


def shipped_recipes() -> dict[str, Path]:
    return shipped("recipes")


def _check_keys(content: object, known: list[str], where: str) -> None:
    if not isinstance(content, dict):
        raise UserError(f"Expected lines of `key: value` in {where}.")
    for key in content:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Known keys: {', '.join(known)}."
            raise UserError(f"Unknown key {key} in {where}. {hint}")


def _describe(problem: Any, stage: str) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    key = str(problem["loc"][0])
    option = "MODEL" if key == "models" or (key == "model" and stage != "train") else f"--{key.replace('_', '-')}"
    if problem["type"] == "missing":
        return f"{option} is required"
    return f"{option} is {reprlib.repr(problem['input'])}: {message[0].lower()}{message[1:]}"
