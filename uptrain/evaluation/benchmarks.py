"""MMLU, GSM8K and HumanEval, with lm-eval's own prompts and scoring."""

import logging
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask
from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._yaml_loader import load_yaml

from uptrain.errors import UserError
from uptrain.evaluation import sets
from uptrain.evaluation.sandbox import Sandbox
from uptrain.report.results import Answer, Score
from uptrain.settings import EvalSettings

_STOCK_TASKS = Path(lm_eval.tasks.__file__).parent

# Advice on lm-eval's own command line, which users of ours can't act on. Its other warnings still show.
_IRRELEVANT = ("`pretrained` model kwarg", "already-initialized model", "Custom kwargs can be passed")
for _name in ("lm_eval.api.task", "lm_eval.models.huggingface"):
    logging.getLogger(_name).addFilter(lambda record: not any(text in record.getMessage() for text in _IRRELEVANT))


@dataclass(frozen=True)
class Protocol:
    stock_config: str
    shots: int
    metric: str
    filter: str = "none"


PROTOCOLS = {
    "mmlu": Protocol("mmlu/default/mmlu_{part}.yaml", shots=5, metric="acc"),
    "gsm8k": Protocol("gsm8k/gsm8k.yaml", shots=5, metric="exact_match", filter="strict-match"),
    "humaneval": Protocol("humaneval/humaneval.yaml", shots=0, metric="pass@1"),
}


class Harness(HFLM):
    def tok_decode(self, tokens: int | list[int], skip_special_tokens: bool = True) -> str:
        """Decode as a continuation. SentencePiece drops a text's leading space, which breaks Python's indents."""
        if isinstance(tokens, int):
            return super().tok_decode(tokens, skip_special_tokens)
        anchor = self.tokenizer.encode("a", add_special_tokens=False)
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        return self.tokenizer.decode(anchor + tokens, **options).removeprefix(self.tokenizer.decode(anchor, **options))


class Benchmark:
    """One benchmark's questions, loaded and sampled once for all the models."""

    def __init__(self, name: str, settings: EvalSettings) -> None:
        self.name, self.protocol = name, PROTOCOLS[name]
        self.sandbox = Sandbox(isolated=not settings.unsafe_no_sandbox)
        if name == "mmlu":
            self.parts = sets.mmlu(settings.data_dir)
        elif name == "gsm8k":
            self.parts = {name: sets.gsm8k(settings.data_dir)}
        else:
            self.sandbox.require_working()
            self.parts = {name: sets.humaneval(settings.data_dir)}
        for part, splits in self.parts.items():
            if not self._stock_config(part).is_file():
                raise UserError(f"{part} in --data-dir is not one of MMLU's subjects.")
            if len(splits.get("dev", splits.get("train", []))) < self.protocol.shots + ("train" in splits):
                raise UserError(f"{name} has too few examples for {self.protocol.shots} shots of {part}.")
        questions = [(part, n) for part in sorted(self.parts) for n in range(len(self.parts[part]["test"]))]
        self.total = len(questions)
        self.sample: dict[str, list[int]] = {}
        count = min(settings.limit or self.total, self.total)
        for part, number in sorted(random.Random(settings.seed).sample(questions, count)):
            self.sample.setdefault(part, []).append(number)

    def score(self, model: LM) -> Score:
        tasks = {part: self._task(part, model.max_length) for part in self.sample}
        output = evaluate(
            model,
            {"tasks": {task.task_name: task for task in tasks.values()}, "groups": {}},
            samples={task.task_name: self.sample[part] for part, task in tasks.items()},
            bootstrap_iters=0,
            confirm_run_unsafe_code=True,
        )
        answers = [
            Answer(task=task, question=row["doc_id"], correct=bool(row[self.protocol.metric]), response=_response(row))
            for task, rows in output["samples"].items()
            for row in rows
            if row["filter"] == self.protocol.filter
        ]
        value = sum(answer.correct for answer in answers) / len(answers)
        return Score(
            metric=self.protocol.metric,
            value=value,
            count=len(answers),
            total=self.total,
            shots=self.protocol.shots,
            answers=answers,
        )

    def _stock_config(self, part: str) -> Path:
        return _STOCK_TASKS / self.protocol.stock_config.format(part=part)

    def _task(self, part: str, context: int) -> ConfigurableTask:
        # Functions stay unresolved: HumanEval's download a metric on import, and run code with no sandbox.
        config = load_yaml(self._stock_config(part), resolve_func=False)
        splits = {name: datasets.Dataset.from_list(rows) for name, rows in self.parts[part].items()}
        config |= {"num_fewshot": self.protocol.shots, "custom_dataset": lambda **_: datasets.DatasetDict(splits)}
        if generation := config.get("generation_kwargs"):
            generation["max_gen_toks"] = min(generation.get("max_gen_toks", 256), context // 2)
        if self.name == "humaneval":
            del config["filter_list"]
            config["metric_list"] = [{"metric": "pass@1", "aggregation": "mean", "higher_is_better": True}]
            config["process_results"] = self._run_tests
        task = ConfigurableTask(config=config)
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        return task

    def _run_tests(self, problem: dict[str, str], completions: list[str]) -> dict[str, bool]:
        program = f"{problem['prompt']}{completions[0]}\n{problem['test']}\ncheck({problem['entry_point']})\n"
        return {"pass@1": self.sandbox.passes(program)}


def _response(row: dict[str, Any]) -> str:
    """The generated text, or the likeliest choice."""
    responses = [repeats[0] for repeats in row["resps"]]
    if isinstance(responses[0], str):
        return responses[0]
    likeliest = max(range(len(responses)), key=lambda choice: responses[choice][0])
    return row["arguments"][likeliest][1].strip()
