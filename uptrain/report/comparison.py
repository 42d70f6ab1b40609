"""Intervals for each score, and for its difference from the first model's on the same questions."""

import math

import numpy as np
from scipy.special import ndtri, stdtrit
from scipy.stats import binomtest

from uptrain.report.results import LOSS, Change, Interval, ModelResult, Results, Score, Window

_UPPER_QUANTILE = 0.975
_Z = float(ndtri(_UPPER_QUANTILE))
# Differences below this are float32 rounding, however steady they are.
_ROUNDING = 1e-5


def compare(results: Results) -> None:
    first = results.models[0]
    for model in results.models:
        for task, score in model.scores.items():
            score.interval = _interval(score)
            if score.answers and score.interval:
                score.at_chance = score.interval[0] <= score.chance if score.chance else score.value == 0
            if model is not first:
                score.change = _change(first.scores[task], score)


def shortfalls(models: list[ModelResult], least: float) -> list[str]:
    """The gate goes by the measured retention: a sample too small to show a loss is no reason to pass."""
    reasons = []
    for model in models:
        if low := [f"{share:.1%} of {task}" for task, share in model.kept.items() if share < least]:
            reasons.append(f"{model.label} keeps {', '.join(low)}")
        if not model.kept:
            reasons.append(f"{model.label} can't be judged, because the first model has no score above chance")
    return reasons


def share_interval(share: float, count: int) -> Interval:
    """Wilson's, which stays sound for few questions and for scores near 0 or 1. Partial credit is rounded."""
    interval = binomtest(round(share * count), count).proportion_ci(method="wilson")
    return float(interval.low), float(interval.high)


def paired_interval(differences: list[float]) -> Interval:
    """Agresti and Min 2005: half a question is added to each outcome, so that no flips at all is not certainty."""
    count = len(differences) + 2
    centre = sum(differences) / count
    reach = _Z * math.sqrt(((sum(each**2 for each in differences) + 1) / count - centre**2) / count)
    return max(-1.0, centre - reach), min(1.0, centre + reach)


def mean_interval(windows: list[Window]) -> Interval | None:
    """Student's, over windows rather than tokens, because the tokens of one text are not independent."""
    if len(windows) < 2:
        return None
    tokens, means = np.array([(window.tokens, window.mean) for window in windows]).T
    centre, count = Window.average(windows), len(windows)
    error = math.sqrt(((tokens / tokens.sum() * (means - centre)) ** 2).sum() * count / (count - 1))
    reach = float(stdtrit(count - 1, _UPPER_QUANTILE)) * error
    return centre - reach, centre + reach


def relative_interval(before: list[Window], after: list[Window]) -> Interval | None:
    """Of the ratio of two paired means, less 1. By the delta method, since the first mean is uncertain too."""
    base = Window.average(before)
    ratio = Window.average(after) / base
    pairs = zip(before, after, strict=True)
    return mean_interval(
        [Window(tokens=old.tokens, mean=ratio - 1 + (new.mean - ratio * old.mean) / base) for old, new in pairs]
    )


def _interval(score: Score) -> Interval | None:
    if score.answers:
        return share_interval(score.value, score.count)
    if not (interval := mean_interval(score.windows)):
        return None
    interval = max(0, interval[0]), interval[1]  # No loss is negative, and so no perplexity is below 1.
    return _exponentials(interval) if score.metric == "perplexity" else interval


def _exponentials(interval: Interval, less: float = 0) -> Interval:
    return math.exp(min(interval[0], 700)) - less, math.exp(min(interval[1], 700)) - less


def _change(first: Score, score: Score) -> Change:
    difference, flipped, interval = score.value - first.value, None, None
    if score.answers and first.answers:
        before = {(answer.task, answer.question): answer.correct for answer in first.answers}
        differences = [answer.correct - before[answer.task, answer.question] for answer in score.answers]
        interval, flipped = paired_interval(differences), sum(each != 0 for each in differences) / len(differences)
    elif score.metric == LOSS:
        difference, interval = score.value / first.value - 1, relative_interval(first.windows, score.windows)
    elif score.windows:
        pairs = zip(first.windows, score.windows, strict=True)
        interval = mean_interval([Window(tokens=old.tokens, mean=new.mean - old.mean) for old, new in pairs])
        if score.metric == "perplexity":
            difference, interval = score.value / first.value - 1, interval and _exponentials(interval, less=1)
    more, less = (score.value, first.value) if score.higher_is_better else (first.value, score.value)
    judged = not first.at_chance and score.metric != "kl" and less > 0
    change = Change(
        difference=difference,
        interval=interval,
        flipped=flipped,
        retention=more / less if judged else None,
        verdict="no interval",
    )
    if interval:
        within_noise = interval[0] - _ROUNDING <= 0 <= interval[1] + _ROUNDING
        change.verdict = "within noise" if within_noise else "better" if more > less else "worse"
    return change
