"""The `uptrain` command. Heavy imports wait until the settings are known to be valid."""

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any, Literal, get_args, get_origin

from pydantic import BeforeValidator
from pydantic.fields import FieldInfo

from uptrain.errors import Terminated, UserError, one_line
from uptrain.recipe import COMMANDS, STAGES, Recipe, load_recipe
from uptrain.settings import ConvertSettings
from uptrain.settings.numbers import parse_length
from uptrain.settings.training import Cluster
from uptrain.settings.yaml_files import DEFAULT_RECIPE, NO_RECIPE

_GATE_FAILED = 3
_REHEARSABLE = ("train", "run")
_FUNCTIONS = {
    "plan": "serving.plan:plan",
    "sweep": "convert.sweep:sweep",
    "convert": "convert:convert",
    "train": "training:train",
    "eval": "evaluation:evaluate",
    "bench": "serving.bench:bench",
    "export": "serving.export:export",
}
_SUMMARIES = {
    "plan": "From a config alone: what each shape of cache saves in serving, and costs in training.",
    "sweep": "Score many shapes of cache from one calibration, and print the command for the best.",
    "convert": "Shrink a checkpoint's KV cache, to grouped heads, a latent or sliding windows.",
    "train": "Uptrain a converted checkpoint.",
    "eval": "Compare models on benchmarks, perplexity and KV size.",
    "bench": "Measure prefill speed, decode speed and cache memory, side by side.",
    "export": "Write a checkpoint as a GGUF file for llama.cpp.",
    "run": "Convert, uptrain and compare, as a recipe says. A rerun continues where it stopped.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the terminal can't show must not cost a result.
    flags = vars(_parser().parse_args(arguments))
    as_json = flags.pop("json", False)
    try:
        result = _execute(flags.pop("command"), load_recipe(flags.pop("named", flags.pop("recipe", None))), flags)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"error: {one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. The same command continues from what was saved.", file=sys.stderr)
        return 130
    except Terminated as stop:
        print(stop, file=sys.stderr)
        return 143
    if result is not None:
        print(result.model_dump_json(indent=2) if as_json else result)
    return _GATE_FAILED if getattr(result, "shortfalls", None) else 0


def _execute(command: str, recipe: Recipe, flags: dict[str, Any]) -> Any:
    _set_up_libraries()
    if flags.pop("dry_run", False):
        return _imported("pipeline:dry_run")(recipe, command, **flags)
    if command in _REHEARSABLE and (stray := flags.keys() & Cluster.model_fields.keys()):
        raise UserError(f"--{min(stray)} is for --dry-run. A real run takes its GPUs from `accelerate launch`.")
    if command == "run":
        return _imported("pipeline:run")(recipe, **flags)
    settings = recipe.settings(COMMANDS[command], flags)
    return _imported(_FUNCTIONS[command])(settings)


def _imported(function: str) -> Callable[..., Any]:
    """Collecting garbage adds over a second to importing torch and transformers, whose objects all stay."""
    if "torch" in sys.modules:  # Then a program has called `main`, and its objects may not stay.
        return resolve_name(f"uptrain.{function}")
    gc.disable()
    try:
        return resolve_name(f"uptrain.{function}")
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or triton ends the command with a long list of leaks.


def _set_up_libraries() -> None:
    from uptrain.runtime.progress import show_logs

    # Huge pages for large tensors. Without them, page faults take a tenth of the time on a CPU.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # In a multi-process launch, one process speaks for all.
    if os.environ.get("RANK", "0") == "0":
        show_logs()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="uptrain", description="Shrink a model's KV cache, and win its quality back.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {
        name: subparsers.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        for name, summary in _SUMMARIES.items()
    }
    run = commands["run"]
    run.add_argument("named", nargs="?", metavar="RECIPE", help="A YAML file, or a shipped recipe such as demo.")
    run.add_argument("--model", help=ConvertSettings.model_fields["model"].description)
    run.add_argument("--out", help="Folder for all three stages (default: runs/RECIPE).")
    shared = {"model", "models", "out"}
    for stage, schema in COMMANDS.items():
        group = run.add_argument_group(stage) if stage in STAGES else None
        for key, field in schema.model_fields.items():
            if key == "models" or (key == "model" and stage != "train"):
                commands[stage].add_argument(
                    key, nargs="*" if key == "models" else "?", metavar="MODEL", help=field.description
                )
            else:
                _add_flag(commands[stage], key, field)
            if group and key not in shared:
                _add_flag(group, key, field)
                shared.add(key)
    for name in _REHEARSABLE:
        group = commands[name].add_argument_group("dry run")
        group.add_argument(
            "--dry-run",
            action="store_true",
            help="From configs alone, say how the training would run on GPUs, in how much memory and time.",
        )
        for key, field in Cluster.model_fields.items():
            _add_flag(group, key, field)
    for name in ("plan", "sweep", "bench"):
        commands[name].add_argument("--json", action="store_true", help="Print JSON instead of tables.")
    for command in commands.values():
        command.add_argument(
            "--recipe",
            help=f"Read settings from a recipe, or from {NO_RECIPE} (default: {DEFAULT_RECIPE}, if there is one).",
        )
    return parser


def _add_flag(parser: argparse._ActionsContainer, key: str, field: FieldInfo) -> None:
    """Values stay text here, so that the schema reads flags and recipes alike."""
    flag, description = f"--{key.replace('_', '-')}", (field.description or "").replace("%", "%%")
    if field.annotation is bool:
        parser.add_argument(flag, action="store_true", help=description)
        return
    if isinstance(field.default, str | int | float):
        description += f" (default: {field.default})"
    if _is_a_length(field.rebuild_annotation()):
        description += " Here 1k is 1,024 tokens."
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else None
    parser.add_argument(flag, metavar="|".join(choices) if choices else None, help=description)


def _is_a_length(annotation: Any) -> bool:
    if isinstance(annotation, BeforeValidator):
        return annotation.func is parse_length
    return any(map(_is_a_length, get_args(annotation)))
