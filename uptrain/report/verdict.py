"""What a report opens with: the cache saved, the scores kept and the speed gained."""

from dataclasses import dataclass

from uptrain.report.results import LOSS, SPEED_CARD, ModelResult, Results, Score
from uptrain.report.summary import Table, change_in_words, title_of, verdict_in_words
from uptrain.settings.evaluation import LONG_PERPLEXITY
from uptrain.settings.numbers import bytes_in_words
from uptrain.settings.rounding import ABOUT_AS_SMALL

_AT_LENGTH = ("recall", LONG_PERPLEXITY)
_LIMITS = {
    "time": "Longer texts take too long on a CPU, but --context {context} tests them anyway.",
    "memory": "Longer texts don't fit in this machine's memory.",
    "max_model_len": "vLLM's max_model_len allows no more.",
}


@dataclass(frozen=True)
class Finding:
    title: str
    figure: str
    detail: str

    def __str__(self) -> str:
        return f"{self.title}: {self.figure}. {self.detail}"


def headline(results: Results) -> str:
    first, last = results.models[0], results.judged
    if last is first:
        return f"{first.label} caches {first.kv_bytes_per_token:,} bytes a token."
    kept = [
        f"{share:.0%} of {title_of(task)}{_caveat(last.scores[task])}"
        for task, share in last.kept.items()
        if last.scores[task].higher_is_better
    ]
    clauses = [f"{last.label} has a KV cache {_cache_in_words(results)}"]
    clauses += [f"keeps {', '.join(kept)}"] if kept else []
    losses = [
        f"{title_of(task)} by {change_in_words(score)}{_caveat(score)}"
        for task, score in last.scores.items()
        if score.metric == LOSS
    ]
    clauses += [f"changes {' and '.join(losses)}"] if losses else []
    if perplexity := last.scores.get("perplexity"):
        clauses.append(f"takes perplexity from {first.scores['perplexity']} to {perplexity}")
    return f"{', '.join(clauses[:-1])}{', and ' * (len(clauses) > 1)}{clauses[-1]}."


def findings(results: Results) -> list[Finding]:
    first, last = results.models[0], results.judged
    return [] if last is first else [_cache_saved(results), _scores_kept(results), *_speed_gained(results)]


def choices_table(results: Results) -> Table:
    """The same three for every model, where there are several to choose from."""
    first, *others = results.models
    rows = []
    for model in others if len(others) > 1 else []:
        weakest = min(model.kept, key=model.kept.__getitem__, default=None)
        least = f"{model.kept[weakest]:.0%} ({title_of(weakest)})" if weakest else "-"
        gain = f"{gains[max(gains)]:.2f}x" if (gains := _gains(first, model)) else "-"
        rows.append([model.label, f"{1 - model.cache_share(first):.0%}", least, gain])
    return Table(["Model", "Cache saved", "Least score kept", "Predicted speed"], rows)


def reach_note(results: Results) -> str | None:
    """A window costs nothing in a text that it covers, so the reader has to know how long the texts were."""
    reached = {
        task: max([0, *(each.length or 0 for each in score.answers), *(each.position or 0 for each in score.windows)])
        for task, score in results.models[0].scores.items()
    }
    if not (reach := results.reach) or not (tested := max(reached.values(), default=0)):
        return None
    shorter = [
        f"But {title_of(task)} reaches only {n:,}." for task, n in reached.items() if n < tested and task in _AT_LENGTH
    ]
    if tested >= reach.context:
        return " ".join([f"Tested in texts of up to {tested:,} tokens, which covers the context.", *shorter])
    reason = [_LIMITS[reach.limit].format(context=reach.context)] if reach.limit and tested == reach.longest else []
    opening = f"Tested only in texts of up to {tested:,} tokens, of a context of {reach.context:,}."
    return " ".join([opening, *reason, *shorter])


def gate(results: Results) -> str | None:
    if not (least := results.settings.get("min_retention")):
        return None
    outcome = f"FAILED: {'; '.join(results.shortfalls)}" if results.shortfalls else "passed"
    return f"The gate of {100 * least:g}% retention {outcome}."


def _cache_saved(results: Results) -> Finding:
    first, last = results.models[0], results.judged
    if results.reach:
        before, after = (bytes_in_words(model.kv_bytes or 0) for model in (first, last))
        detail = f"A request of {results.reach.context:,} tokens takes {after} instead of {before}."
    else:
        detail = f"A token takes {last.kv_bytes_per_token:,} bytes instead of {first.kv_bytes_per_token:,}."
    if last.servers:
        detail += f" It loads in {', '.join(last.servers)}."
    return Finding("Cache saved", f"{1 - last.cache_share(first):.0%}", detail)


def _scores_kept(results: Results) -> Finding:
    model = results.judged
    kept = sorted(model.kept.items(), key=lambda pair: pair[1])
    but = f" With a cache about as small, {rival.label} has a lower KL." if (rival := _rounded_rival(results)) else ""
    if not kept:
        return Finding("Scores kept", "unknown", f"No task gave a score above chance to compare with.{but}")
    ends = dict.fromkeys(f"{share:.0%}" for _, share in (kept[0], kept[-1]))
    shares = (f"{title_of(task)} {share:.0%}{_caveat(model.scores[task])}" for task, share in kept)
    return Finding("Scores kept", " to ".join(ends), f"{', '.join(shares)}.{but}")


def _rounded_rival(results: Results) -> ModelResult | None:
    """The first model with its cache rounded, if that does better. KL is the one score with next to no noise."""
    first, last = results.models[0], results.judged
    rivals = [
        model
        for model in results.models
        if model.rounding and model.fingerprint == first.fingerprint and "kl" in model.scores
        if model.cache_share(first) <= ABOUT_AS_SMALL * last.cache_share(first)
        if model.scores["kl"].value < last.scores["kl"].value
    ]
    return min(rivals, key=lambda model: model.scores["kl"].value, default=None)


def _speed_gained(results: Results) -> list[Finding]:
    if not (gains := _gains(results.models[0], results.judged)):
        return []
    assert results.reach
    requests = max(gains)
    detail = (
        f"Not measured: this is the roofline of an {SPEED_CARD.upper()} that decodes {requests} "
        f"request{'s' * (requests > 1)} of {results.reach.context:,} tokens. "
        + f"For one request it is {gains[1]:.2f}x. " * (requests > 1)
        + "uptrain bench measures your own hardware."
    )
    return [Finding("Predicted speed", f"{gains[requests]:.2f}x", detail)]


def _gains(first: ModelResult, model: ModelResult) -> dict[int, float]:
    before = first.predicted_speeds
    return {requests: speed / before[requests] for requests, speed in model.predicted_speeds.items() if before}


def _cache_in_words(results: Results) -> str:
    first, last = results.models[0], results.judged
    share = last.cache_share(first)
    size = "of the same size" if share == 1 else f"{1 / share:.3g}x smaller" if share < 1 else f"{share:.3g}x larger"
    follows_length = share != last.kv_bytes_per_token / first.kv_bytes_per_token
    return f"{size} at {results.reach.context:,} tokens" if results.reach and follows_length else size


def _caveat(score: Score) -> str:
    """A share alone can mislead: guessing keeps half of an MMLU score of 50%."""
    if score.like_guessing:
        return " (at chance)"
    assert score.change
    return f" ({verdict_in_words(score.change)})" if score.change.verdict == "within noise" else ""
