"""The scores, in the words and tables that the terminal, the page and W&B all show."""

from dataclasses import dataclass

from uptrain.report.results import LOSS, Change, Results, Score
from uptrain.runtime.tables import text_table
from uptrain.settings.evaluation import CHAT, LONG_PERPLEXITY
from uptrain.settings.rounding import BITS

_TITLES = {
    "perplexity": "Perplexity",
    "kl": "KL",
    LONG_PERPLEXITY: "Long perplexity",
    "recall": "Recall",
    CHAT: "Chat",
    "mmlu": "MMLU",
    "gsm8k": "GSM8K",
    "humaneval": "HumanEval",
    "gsm8k_loss": "GSM8K loss",
    "humaneval_loss": "HumanEval loss",
}
_LARGE_CHANGE = 0.1
_FLIPS_SHOWN_PER_TASK = 2
_RESPONSE_CHARACTERS_SHOWN = 500


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    left: int = 1
    """How many columns hold words rather than figures."""

    def __str__(self) -> str:
        return text_table(self.header, self.rows, self.left)


def title_of(task: str) -> str:
    return _TITLES.get(task, task)


def verdict_in_words(change: Change) -> str:
    """With few questions even a total loss is within noise, and those words would say that it is nothing."""
    is_large = change.retention is not None and abs(change.retention - 1) > _LARGE_CHANGE
    return "too few samples to be sure" if is_large and change.verdict == "within noise" else change.verdict


def change_in_words(score: Score) -> str:
    assert score.change
    return _signed(score, score.change.difference) + " points" * bool(score.answers)


def _signed(score: Score, difference: float) -> str:
    if score.answers:
        return f"{100 * difference:+.1f}"
    if not score.changes_relatively:
        return f"{difference:+.3f}"
    return f"{difference:+,.1%}" if difference < 1e4 else f"{100 * difference:+.1e}%"


def verdict_of(first: Score, score: Score) -> str:
    assert score.change
    if first.at_chance and score.at_chance:
        return "both at chance, so this shows nothing" if score.chance else "both score zero, so this shows nothing"
    verdict = "differs" if score.metric == "kl" and score.change.verdict == "worse" else verdict_in_words(score.change)
    return verdict + ", and at chance" * score.like_guessing


def scores_table(results: Results, intervals: bool = False) -> Table:
    def cell(score: Score) -> str:
        reach = " ({} to {})".format(*map(score.in_words, score.interval)) if intervals and score.interval else ""
        return f"{score}{reach}{' at chance' * score.like_guessing}"

    first = results.models[0]
    rows = [
        [
            *(
                model.label,
                f"{model.kv_bytes_per_token:,}",
                f"{model.cache_share(first):.1%}",
            ),
            *("-" if task == "kl" and model is first else cell(score) for task, score in model.scores.items()),
        ]
        for model in results.models
    ]
    size = f"KV size at {results.reach.context:,}" if results.reach else "KV size"
    return Table(["Model", "KV bytes/token", size, *map(title_of, first.scores)], rows)


def changes_table(results: Results) -> Table:
    first, *others = results.models
    rows = []
    for model in others:
        for task, score in model.scores.items():
            if change := score.change:
                interval = [_signed(score, each) for each in change.interval or ()]
                rows.append(
                    [
                        *(model.label, title_of(task), verdict_of(first.scores[task], score)),
                        *(change_in_words(score), " to ".join(interval) or "-"),
                        *("-" if share is None else f"{share:.1%}" for share in (change.retention, change.flipped)),
                    ]
                )
    return Table(["Model", "Task", "Verdict", "Change", "95% interval", "Kept", "Flipped"], rows, left=3)


def flips_table(results: Results) -> Table:
    """A few questions on which the judged model and the first disagree, losses first."""
    first, last = results.models[0], results.judged
    rows = []
    for task, score in last.scores.items():
        if task == CHAT:  # All of its answers are shown anyway.
            continue
        before = {(answer.task, answer.question): answer for answer in first.scores[task].answers}
        pairs = [(before[key], new) for new in score.answers if (key := (new.task, new.question)) in before]
        flips = sorted((pair for pair in pairs if pair[0].correct != pair[1].correct), key=lambda pair: pair[1].correct)
        rows += [
            [
                *(title_of(task), "lost" if new.correct < old.correct else "gained", new.asked, new.expected),
                *(answer.response[:_RESPONSE_CHARACTERS_SHOWN] for answer in (old, new)),
            ]
            for old, new in flips[:_FLIPS_SHOWN_PER_TASK]
        ]
    return Table(["Task", "Outcome", "Question", "Expected", "First model", "Last model"], rows, left=6)


def method_notes(results: Results) -> list[str]:
    notes = ["KV size: counted in a real cache, at the width of the stored weights."]
    if kinds := dict.fromkeys(model.rounding for model in results.models if model.rounding):
        named = _listed([f"{kind} takes {BITS[kind]:g}" for kind in kinds])
        notes.append(f"A name after + is a cache rounded as servers do it. In bits a number, {named}.")
    for task, score in results.models[0].scores.items():
        if score.total is None:
            measure = "nats a token from the first model, on " * (task == "kl")
            method = f"{measure}{score.count:,} tokens of {results.perplexity_text}"
            if task == LONG_PERPLEXITY:
                method += f", spread through texts of {score.windows[-1].position:,} tokens"
        elif task == CHAT:
            method = (
                f"the share of {score.count:,} greedy answers of up to {score.answer_tokens:,} tokens that end "
                "cleanly, whether or not they are right"
            )
        else:
            part = f"a sample of {score.count:,} of" if score.count < score.total else "all"
            measure = "nats a token of the reference solutions," if score.metric == LOSS else score.metric
            method = f"{score.shots}-shot {measure} on {part} {score.total:,} questions"
        if lengths := sorted({answer.length for answer in score.answers if answer.length}):
            method += f", in prompts of {_listed([f'{length:,}' for length in lengths])} tokens"
        method += f"; chance is {score.chance:.1%}" * bool(score.chance)
        method += "; lower is better" * (not score.higher_is_better)
        if cut := max(sum(answer.truncated for answer in model.scores[task].answers) for model in results.models):
            method += f"; {cut:,} of the prompts lost their start to fit the context"
        if score.shortened:
            method += f"; {score.shortened:,} of the problems were cut short to fit the context or the memory"
        notes.append(f"{title_of(task)}: {method}.")
    if tokens := results.settings.get("answer_tokens"):
        notes.append(f"The benchmarks' written answers were cut off at {tokens:,} tokens.")
    return notes


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
