"""The loss on GSM8K's and HumanEval's reference solutions: one forward pass a problem, and nothing generated."""

import math
from itertools import takewhile
from pathlib import Path

from uptrain.data.tokens import opening_ids
from uptrain.errors import UserError
from uptrain.evaluation import sets
from uptrain.evaluation.backends import Continuation
from uptrain.evaluation.subject import Subject
from uptrain.report.results import LOSS, Score, Window
from uptrain.settings import EvalSettings

# Some thousands of tokens from each set, which takes minutes on a CPU.
_USUAL_PROBLEMS = 64


class Solutions:
    """One set's problems, loaded and sampled once for all the models."""

    def __init__(self, name: str, settings: EvalSettings) -> None:
        problems = _prompts_and_solutions(name, settings.data_dir)
        self.name, self.total = name, len(problems)
        self.problems = [problems[n] for n in sets.sample(self.total, settings.limit or _USUAL_PROBLEMS, settings.seed)]

    def score(self, subject: Subject, context: int) -> Score:
        """`context` is the shortest of the models', so that all are scored on the same tokens."""
        whole = [_tokenised(subject, prompt, solution) for prompt, solution in self.problems]
        if not all(each.prompt and each.text for each in whole):
            raise UserError(f"A problem in {self.name} has an empty prompt or solution. Check --data-dir.")
        opening = tuple(opening_ids(subject.tokenizer))
        fitted = [_fitted(each, context, opening) for each in whole]
        losses = subject.losses(fitted)
        if not all(map(math.isfinite, losses)):
            raise subject.non_finite_error()
        windows = [Window(tokens=len(each.text), mean=loss) for each, loss in zip(fitted, losses, strict=True)]
        return Score(
            metric=LOSS,
            value=Window.average(windows),
            count=len(windows),
            total=self.total,
            shots=0,
            higher_is_better=False,
            shortened=sum(before != after for before, after in zip(whole, fitted, strict=True)),
            prompts={self.name: self.problems[0][0]},
            windows=windows,
        )


def _prompts_and_solutions(name: str, folder: Path | None) -> list[tuple[str, str]]:
    if name == "gsm8k_loss":
        rows = sets.gsm8k(folder, ("test",))["test"]
        return [(f"Question: {row['question']}\nAnswer:", f" {row['answer']}") for row in rows]
    rows = sets.humaneval(folder, ("prompt", "canonical_solution"))["test"]
    return [(row["prompt"], row["canonical_solution"]) for row in rows]


def _tokenised(subject: Subject, prompt: str, solution: str) -> Continuation:
    """As one text, because some tokenizers join a line break to the indent after it, and others to the quotes before.

    A token that spans both parts belongs to the solution.
    """
    tokenizer = subject.tokenizer
    alone, joined = tokenizer([prompt, prompt + solution], verbose=False).input_ids
    if subject.checkpoint.config.is_encoder_decoder:
        return Continuation(tuple(alone), tuple(tokenizer(solution, add_special_tokens=False).input_ids))
    if joined[-1:] == [tokenizer.eos_token_id]:
        joined.pop()
    start = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(alone, joined, strict=False))))
    return Continuation(tuple(joined[:start]), tuple(joined[start:]))


def _fitted(whole: Continuation, context: int, opening: tuple[int, ...]) -> Continuation:
    """The prompt loses its start after any BOS, and the solution its end, but each may keep half of the context."""
    solution = whole.text[: max(context - len(whole.prompt), context // 2)]
    prompt = whole.prompt[len(solution) - context :]
    return Continuation(opening + prompt[len(opening) :], solution)
