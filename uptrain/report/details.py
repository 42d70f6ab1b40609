"""The tables behind a verdict: scores at length, answers in chat, and how each model was made."""

import statistics
from collections.abc import Callable
from typing import get_args

from uptrain.report.results import Answer, Fault, ModelResult, Results, Step, Window, perplexity_of
from uptrain.report.summary import Table
from uptrain.settings.evaluation import CHAT, LONG_PERPLEXITY
from uptrain.settings.numbers import count_in_words


def perplexity_by_position(model: ModelResult) -> dict[int, float]:
    windows = score.windows if (score := model.scores.get(LONG_PERPLEXITY)) else []
    stretches: dict[int, list[Window]] = {}
    for window in windows:
        stretches.setdefault(window.position or 0, []).append(window)
    return {position: perplexity_of(each) for position, each in stretches.items()}


def recall_by_length(model: ModelResult) -> dict[float, float]:
    return _recalled(model, lambda answer: answer.length)


def recall_by_depth(model: ModelResult, length: float) -> dict[float, float]:
    return _recalled(model, lambda answer: answer.depth if answer.length == length else None)


def positions_table(results: Results) -> Table:
    rows = [
        [model.label, *map(model.scores[LONG_PERPLEXITY].in_words, perplexities.values())]
        for model in results.models
        if (perplexities := perplexity_by_position(model))
    ]
    return Table(["Perplexity by position", *map("{:,}".format, perplexity_by_position(results.models[0]))], rows)


def lengths_table(results: Results) -> Table:
    lengths = recall_by_length(results.models[0])
    rows = [[model.label, *map("{:.0%}".format, recall_by_length(model).values())] for model in results.models]
    return Table(["Recall by length", *map("{:,}".format, lengths)], rows if lengths else [])


def depths_table(results: Results) -> Table:
    depths = _recalled(results.models[0], lambda answer: answer.depth)
    rows = [
        [model.label, f"{length:,}", *(f"{shares[depth]:.0%}" if depth in shares else "-" for depth in depths)]
        for length in recall_by_length(results.models[0])
        for model in results.models
        for shares in [recall_by_depth(model, length)]
    ]
    return Table(["Model", "Length", *(f"{depth:.0%} deep" for depth in depths)], rows)


def faults_table(results: Results) -> Table:
    rows = [
        [
            model.label,
            str(score.count),
            *(str(sum(a.fault == fault for a in score.answers)) for fault in get_args(Fault)),
        ]
        for model in results.models
        if (score := model.scores.get(CHAT))
    ]
    return Table(["Chat", "Answers", "Loop", "Never stop", "Empty"], rows)


def conversations(results: Results) -> list[tuple[Answer, ...]]:
    """For each prompt, the first model's answer and the judged one's."""
    first, last = results.models[0], results.judged
    models = [first] if last is first else [first, last]
    return list(zip(*(model.scores[CHAT].answers for model in models), strict=True)) if CHAT in first.scores else []


def conversations_table(results: Results) -> Table:
    rows = [
        [answers[0].asked, model.label, answer.response, answer.fault or ""]
        for answers in conversations(results)
        for model, answer in zip((results.models[0], results.judged), answers, strict=False)
    ]
    return Table(["Prompt", "Model", "Answer", "Fault"], rows, left=4)


def making_table(results: Results) -> Table:
    """A model's stages include those of the model that it was made from, which are listed only once."""
    listed: list[list[Step]] = []
    rows = []
    for model in results.models:
        for number, step in enumerate(model.steps, start=1):
            if model.steps[:number] not in listed:
                listed.append(model.steps[:number])
                tokens = count_in_words(step.tokens) if step.tokens else "-"
                rows.append([model.label, step.method, tokens, _duration(step.seconds)])
    return Table(["Model", "Method", "Tokens", "Time"], rows, left=2)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return (
        f"{seconds:.0f} s"
        if seconds < 100
        else f"{seconds / 60:.0f} min"
        if seconds < 6000
        else f"{seconds / 3600:,.1f} h"
    )


def _recalled(model: ModelResult, group_of: Callable[[Answer], float | None]) -> dict[float, float]:
    marks: dict[float, list[float]] = {}
    for answer in score.answers if (score := model.scores.get("recall")) else []:
        if (group := group_of(answer)) is not None:
            marks.setdefault(group, []).append(answer.correct)
    return {group: statistics.mean(each) for group, each in sorted(marks.items())}
