"""Run a shipped recipe beside mean pooling, on local text and sets, into recipes.json. A rerun continues."""

import argparse
import json
import shlex
import sys
from pathlib import Path
from typing import Any

from measuring import record, run_uptrain

from uptrain.convert.job import USABLE_PERPLEXITY_RATIO
from uptrain.recipe import load_recipe
from uptrain.report.results import ModelResult, Results
from uptrain.runtime.folders import differences
from uptrain.serving.bench import Bench
from uptrain.settings import ConvertSettings, EvalSettings

WRITTEN_TASKS = ("gsm8k", "humaneval")


class Steps:
    def __init__(self, recipe: str, data_dir: Path, out: Path) -> None:
        self.recipe, self.data_dir, self.out = recipe, data_dir, out

    def run(self, name: str, command: str, *arguments: str | Path) -> Path:
        """Returns the step's output, which for `bench` is what it printed."""
        output, note = self.out / name, self.out / f"{name}.step.json"
        if not note.exists():
            words = [command, *map(str, arguments), "--recipe", self.recipe]
            words += ["--json"] if command == "bench" else ["--out", str(output)]
            usage = run_uptrain(*words, stdout=output if command == "bench" else None)
            line = shlex.join(["uptrain", *words]).replace(str(self.out), "OUT").replace(str(self.data_dir), "DATA")
            note.write_text(json.dumps({"command": line, "minutes": round(usage.seconds / 60, 1)}))
        return output

    def require_unchanged(self, settings: dict[str, Any]) -> None:
        """Finished steps are skipped, so they have to be from these settings."""
        file = self.out / "settings.json"
        if file.exists() and (changed := differences(json.loads(file.read_text()), settings)):
            sys.exit(f"{self.out} is from other settings, so give a new folder: {'; '.join(changed)}.")
        self.out.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))

    def scored(
        self, name: str, models: dict[str, str | Path], tasks: list[str], limit: str | None = None
    ) -> dict[str, ModelResult]:
        options = ["--tasks", ",".join(tasks), "--data-dir", self.data_dir, "--cache-dir", self.out / "answers"]
        options += ["--limit", limit] if limit else []
        return dict(zip(models, Results.read(self.run(name, "eval", *models.values(), *options)).models, strict=True))

    def notes(self) -> dict[str, Any]:
        files = sorted(self.out.glob("*.step.json"), key=lambda file: file.stat().st_mtime)
        return {file.name.removesuffix(".step.json"): json.loads(file.read_text()) for file in files}


def summary(model: ModelResult) -> dict[str, Any]:
    kept = {"value": True, "interval": True, "count": True, "total": True, "change": {"difference", "interval"}}
    scores = {task: score.model_dump(include=kept, exclude_none=True) for task, score in model.scores.items()}
    return {"parameters": model.parameters, "kv_bytes_per_token": model.kv_bytes_per_token, "scores": scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="Holds corpus/ and the sets.")
    parser.add_argument("recipe")
    parser.add_argument("out", type=Path, help="Keeps the checkpoints and answers.")
    parser.add_argument("--limit", help="In place of the recipe's, for the tasks without long written answers.")
    arguments = parser.parse_args()
    recipe, corpus = load_recipe(arguments.recipe), arguments.data_dir.resolve() / "corpus"
    steps = Steps(arguments.recipe, corpus.parent, arguments.out.resolve())
    steps.require_unchanged(recipe.content | {"limit": arguments.limit})
    original, tasks = recipe.settings(ConvertSettings).model, recipe.settings(EvalSettings).tasks

    fitted = steps.run("fitted", "convert", "--calibration", corpus)
    uptrained = steps.run("uptrained", "train", "--model", fitted, "--data", corpus)
    pooled = steps.run("pooled", "convert", "--method", "mean")
    models = {"original": original, "mean-pooled": pooled, "fitted": fitted, "uptrained": uptrained}
    results = steps.scored("scores", models, [task for task in tasks if task not in WRITTEN_TASKS], arguments.limit)
    figures = {label: summary(result) for label, result in results.items()}

    for label in list(models)[1:] if recipe.section("bench") else []:
        timed = Bench.model_validate_json(steps.run(f"speed-{label}", "bench", original, models[label]).read_bytes())
        before, after = timed.decode
        figures[label]["decoding"] = after.model_dump(include={"batch", "context", "tokens_per_second"})
        figures[label]["decoding"]["original_tokens_per_second"] = before.tokens_per_second

    if written := [task for task in tasks if task in WRITTEN_TASKS]:
        # What an unusable model writes is noise, and it never stops early.
        most = USABLE_PERPLEXITY_RATIO * results["original"].scores["perplexity"].value
        writers = {label: model for label, model in models.items() if results[label].scores["perplexity"].value < most}
        for label, result in steps.scored("written-scores", writers, written).items():
            figures[label]["scores"] |= summary(result)["scores"]
    record("recipes", arguments.recipe, {"steps": steps.notes(), "models": figures})


if __name__ == "__main__":
    main()
