"""Score a benchmark with lm-eval's own prompts and metrics, question by question."""

import statistics
from collections.abc import Iterator
from numbers import Real
from typing import Any

from lm_eval.api.metrics import mean
from lm_eval.api.task import ConfigurableTask
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS, DEFAULT_OTHER_SEED
from lm_eval.evaluator import evaluate

from uptrain.errors import UserError
from uptrain.evaluation import sets
from uptrain.evaluation.subject import Subject
from uptrain.evaluation.tasks import tasks_named
from uptrain.report.results import Answer, Score
from uptrain.settings import EvalSettings

_QUESTION_CHARACTERS_KEPT = 600

Row = dict[str, Any]


class Benchmark:
    """One benchmark's questions, loaded and sampled once for all the models."""

    def __init__(self, name: str, settings: EvalSettings) -> None:
        self.name, self.chat = name, settings.chat_template and name != "humaneval"
        self.tasks = {task.task_name: task for task in tasks_named(name, settings)}
        first = next(iter(self.tasks.values()))
        self.metric, self.aggregate = next(iter(first.aggregation().items()))
        self.higher_is_better = first.higher_is_better().get(self.metric) is not False
        if any(self.metric not in task.aggregation() for task in self.tasks.values()):
            raise UserError(f"The tasks in {name} have no metric in common. Name them one by one.")
        questions = [(part, n) for part, task in self.tasks.items() for n in range(len(task.eval_docs))]
        self.total = len(questions)
        self.sample: dict[str, list[int]] = {}
        for part, number in sorted(questions[n] for n in sets.sample(self.total, settings.limit, settings.seed)):
            self.sample.setdefault(part, []).append(number)

    def texts(self) -> Iterator[str]:
        """The text fields of the sampled questions."""
        for part, numbers in self.sample.items():
            records = self.tasks[part].eval_docs
            yield from (value for number in numbers for value in records[number].values() if isinstance(value, str))

    def limit_answers(self, tokens: int) -> None:
        """The same limit for every model, so that none gets longer to answer."""
        for task in self.tasks.values():
            if generation := task.config.generation_kwargs:
                generation["max_gen_toks"] = min(generation.get("max_gen_toks", DEFAULT_MAX_GEN_TOKS), tokens)

    def score(self, subject: Subject) -> Score:
        tasks = {part: self.tasks[part] for part in self.sample}
        for task in tasks.values():
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        output = evaluate(
            subject,
            {"tasks": tasks, "groups": {}},
            samples=self.sample,
            bootstrap_iters=0,
            apply_chat_template=self.chat,
            fewshot_as_multiturn=self.chat,
            confirm_run_unsafe_code=True,
        )
        # There is a row for each of a task's answer filters. The first is the strictest.
        rows = [
            (tasks[part], row)
            for part, logged in output["samples"].items()
            for row in logged
            if row["filter"] == logged[0]["filter"]
        ]
        values = [row[self.metric] for _, row in rows]
        method = {
            "metric": self.metric,
            "total": self.total,
            "shots": rows[0][0].config.num_fewshot or 0,
            "prompts": {task.task_name: row["arguments"][0][0] for task, row in reversed(rows)},
            "higher_is_better": self.higher_is_better,
        }
        if self.aggregate is not mean or not all(
            isinstance(value, Real) and 0 <= float(value) <= 1 for value in values
        ):
            return Score(value=self.aggregate(values), count=len(rows), **method)
        chances = [1 / len(row["resps"]) if task.OUTPUT_TYPE == "multiple_choice" else 0 for task, row in rows]
        answers = [self._answer(task, row, subject) for task, row in rows]
        return Score.of(answers, chance=statistics.mean(chances), **method)

    def _answer(self, task: ConfigurableTask, row: Row, subject: Subject) -> Answer:
        responses = [repeats[0] for repeats in row["resps"]]
        prompt, rest = row["arguments"][0]
        expected, size = row["target"], len(subject.tokenizer(prompt, verbose=False).input_ids)
        if task.OUTPUT_TYPE == "generate_until":
            response, size = responses[0], size + rest["max_gen_toks"]
        else:
            choices = [choice.strip() for _, choice in row["arguments"]]
            response = choices[max(range(len(choices)), key=lambda choice: responses[choice][0])]
            expected = choices[expected] if isinstance(expected, int) and len(choices) > 1 else expected
        return Answer(
            task=task.task_name,
            question=row["doc_id"],
            correct=row[self.metric],
            response=response,
            asked=str(task.doc_to_text(row["doc"]))[-_QUESTION_CHARACTERS_KEPT:],
            expected="" if self.name == "humaneval" else str(expected)[-_QUESTION_CHARACTERS_KEPT:],
            truncated=size > subject.max_length,
        )
