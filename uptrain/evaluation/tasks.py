"""Build lm-eval's tasks: MMLU, GSM8K and HumanEval on sets that we load, and any other as lm-eval has it."""

import difflib
from functools import cache, partial
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

from uptrain.errors import UserError, one_line
from uptrain.evaluation import sets
from uptrain.evaluation.sandbox import Sandbox
from uptrain.settings import EvalSettings
from uptrain.settings.evaluation import OWN_TASKS

_STOCK_TASKS = Path(lm_eval.tasks.__file__).parent
_SHOTS = 5


def tasks_named(name: str, settings: EvalSettings) -> list[ConfigurableTask]:
    """One for each subject, or each member of a group."""
    if name == "mmlu":
        subjects = sorted(sets.mmlu(settings.data_dir).items())
        return [_stock(f"mmlu/default/mmlu_{subject}.yaml", splits, _SHOTS) for subject, splits in subjects]
    if name == "gsm8k":
        return [_stock("gsm8k/gsm8k.yaml", sets.gsm8k(settings.data_dir), _SHOTS)]
    if name == "humaneval":
        sandbox = Sandbox(isolated=not settings.unsafe_no_sandbox)
        sandbox.require_working()
        changes = {
            # Many tokenizers join a line break to the indent after it. To their models, a prompt that ends in a bare
            # line break says that the function is over, and every answer is empty.
            "doc_to_text": "{{prompt.rstrip()}}",
            "filter_list": None,
            "metric_list": [{"metric": "pass@1", "aggregation": "mean", "higher_is_better": True}],
            "process_results": partial(_run_tests, sandbox),
        }
        return [_stock("humaneval/humaneval.yaml", sets.humaneval(settings.data_dir), 0, **changes)]
    return _other(name, settings.unsafe_no_sandbox)


def _stock(config_file: str, splits: sets.Splits, shots: int, **changes: Any) -> ConfigurableTask:
    path = _STOCK_TASKS / config_file
    if not path.is_file():
        raise UserError(f"{path.stem.removeprefix('mmlu_')} in --data-dir is not one of MMLU's subjects.")
    if len(splits.get("dev", splits.get("train", []))) < shots + ("train" in splits):
        raise UserError(f"{path.stem} has too few examples for {shots} shots.")
    # Functions stay unresolved: HumanEval's download a metric on import, and run code with no sandbox.
    config = load_yaml(path, resolve_func=False)
    loaded = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    return ConfigurableTask(config=config | {"num_fewshot": shots, "custom_dataset": lambda **_: loaded} | changes)


def _run_tests(sandbox: Sandbox, problem: dict[str, str], completions: list[str]) -> dict[str, bool]:
    program = f"{problem['prompt']}{completions[0]}\n{problem['test']}\ncheck({problem['entry_point']})\n"
    return {"pass@1": sandbox.passes(program)}


@cache
def _manager(with_stock_tasks: bool) -> lm_eval.tasks.TaskManager:
    """Indexing the stock tasks takes many seconds."""
    return lm_eval.tasks.TaskManager(include_defaults=with_stock_tasks)


def _other(name: str, may_run_code: bool) -> list[ConfigurableTask]:
    is_file = Path(name).is_file()
    manager = _manager(not is_file)
    if not is_file and name not in manager.all_tasks:
        close = difflib.get_close_matches(name, [*OWN_TASKS, *manager.all_tasks], n=1)
        hint = f"Did you mean {close[0]}?" if close else "`lm-eval ls tasks` lists them."
        raise UserError(f"{name} in --tasks is neither one of {', '.join(OWN_TASKS)} nor an lm-eval task. {hint}")
    try:
        tasks = list(manager.load([name])["tasks"].values())
    except Exception as error:  # Each task has its own code, and loads its own set.
        raise UserError(f"lm-eval can't load the task {name}: {one_line(error)}") from None
    if any(task.config.unsafe_code for task in tasks) and not may_run_code:
        raise UserError(f"{name} runs generated code outside the sandbox. Leave it out, or give --unsafe-no-sandbox.")
    return tasks
