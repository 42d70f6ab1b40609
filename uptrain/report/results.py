"""results.json."""

import math
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from uptrain.checkpoint.manifest import read_versioned
from uptrain.settings.rounding import Rounding

RESULTS = "results.json"
REPORT = "report.html"
FORMAT_VERSION = 1
LOSS = "solution_loss"
"""The metric of the solutions tasks, whose windows are their problems."""
SPEED_CARD = "h100"
"""The GPU for which speeds are predicted."""

Interval = tuple[float, float]
Fault = Literal["loops", "never stops", "is empty"]


class Answer(BaseModel):
    task: str
    question: int
    correct: float
    """1 or 0, or between them for a metric with partial credit."""
    response: str
    asked: str = ""
    """The end of the question, without its examples."""
    expected: str = ""
    truncated: bool = False
    """Whether the start of the prompt was cut off to fit the model's context."""
    fault: Fault | None = None
    """In chat, where an answer is correct if it has none."""
    length: int | None = None
    depth: float | None = None
    """In recall: the prompt's tokens, and the middle of the fifth of it in which the fact stands."""


class Window(BaseModel):
    tokens: int
    mean: float
    """The loss or divergence, in nats a token."""
    position: int | None = None
    """Where in its text the window ends."""

    @staticmethod
    def average(windows: list[Window]) -> float:
        return sum(each.tokens * each.mean for each in windows) / sum(each.tokens for each in windows)


def perplexity_of(windows: list[Window]) -> float:
    return math.exp(min(Window.average(windows), 700))


class Change(BaseModel):
    """From the first model's score, on the same questions."""

    difference: float
    """For perplexity and the loss on solutions it is relative, so 0.1 is a tenth higher."""
    interval: Interval | None
    """Paired, at 95%."""
    flipped: float | None = None
    """The share of questions that one model gets right and the other wrong."""
    retention: float | None = None
    """This score over the first model's, or the reverse where lower is better. None if the first is at chance."""
    verdict: Literal["better", "worse", "within noise", "no interval"]


class Score(BaseModel):
    metric: str
    value: float
    count: int
    """Questions asked, or tokens predicted."""
    total: int | None = None
    """Questions in the whole benchmark."""
    shots: int | None = None
    answer_tokens: int | None = None
    """In chat, where an answer that reaches this many never stops."""
    higher_is_better: bool = True
    chance: float = 0.0
    interval: Interval | None = None
    at_chance: bool = False
    change: Change | None = None
    shortened: int = 0
    """In recall and a loss on solutions: the problems that were cut to fit the context."""
    prompts: dict[str, str] = {}
    """Each task's first prompt, whole."""
    answers: list[Answer] = []
    windows: list[Window] = []

    @classmethod
    def of(cls, answers: list[Answer], **method: Any) -> Score:
        value = sum(answer.correct for answer in answers) / len(answers)
        return cls(value=value, count=len(answers), answers=answers, **method)

    @property
    def like_guessing(self) -> bool:
        """At chance in a task with choices. In any other, chance is just a score of zero."""
        return self.at_chance and self.chance > 0

    @property
    def changes_relatively(self) -> bool:
        return self.metric == LOSS or (self.metric == "perplexity" and bool(self.windows))

    def in_words(self, value: float) -> str:
        if self.answers:
            return f"{value:.1%}"
        return f"{value:.3f}" if self.metric in ("kl", LOSS) else f"{value:,.2f}" if value < 1e6 else f"{value:.1e}"

    def __str__(self) -> str:
        return self.in_words(self.value)


class Step(BaseModel):
    """A conversion or a training run."""

    method: str
    tokens: int | None = None
    seconds: float | None = None


class ModelResult(BaseModel):
    label: str
    model: str
    fingerprint: str
    stored_dtype: str
    compute_dtype: str
    rounding: Rounding | None = None
    """Of its cache. Such an entry follows the same model's with no rounding."""
    parameters: int
    kv_bytes_per_token: int
    """Counted in a real cache, at the width of its rounding, else 16 bits beside rounded rows, else as stored."""
    kv_bytes: int | None = None
    """For one request of the whole context, where windows count."""
    kv_bytes_by_context: list[tuple[int, int]] = []
    predicted_speeds: dict[int, float] = {}
    """By the number of requests, each of the whole context: the roofline of decoding, in tokens a second."""
    steps: list[Step] = []
    servers: list[str] = []
    """Those that load it, if uptrain converted it."""
    layer_errors: list[float] = []
    training_curve: list[tuple[int, float]] = []
    """Tokens, and perplexity on the run's own held-out text."""
    teacher_perplexity: float | None = None
    """On that text. Training without distillation loads no teacher."""
    scores: dict[str, Score]

    @property
    def kept(self) -> dict[str, float]:
        """By task, wherever it can be judged."""
        shares = {task: score.change.retention for task, score in self.scores.items() if score.change}
        return {task: share for task, share in shares.items() if share is not None}

    def cache_share(self, first: ModelResult) -> float:
        """At the whole context. Results of release 0.1.0 know only one token's."""
        return (self.kv_bytes or self.kv_bytes_per_token) / (first.kv_bytes or first.kv_bytes_per_token)


class Reach(BaseModel):
    context: int
    """What the verdict is for: --context, the conversion's, or else the models' own."""
    longest: int
    """The most of it that could be tested."""
    limit: str | None = None
    """Why that is less: time, memory or max_model_len."""


class Results(BaseModel):
    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]
    versions: dict[str, str]
    perplexity_text: str | None
    reach: Reach | None = None
    shortfalls: list[str] = []
    """Why --min-retention was not met."""
    models: list[ModelResult]

    @property
    def judged(self) -> ModelResult:
        """The one that the verdict is about: the last model as it is, or a lone model's last rounding."""
        return next((model for model in reversed(self.models[1:]) if not model.rounding), self.models[-1])

    @classmethod
    def read(cls, folder: Path) -> Results:
        return read_versioned(folder / RESULTS, cls)

    def __str__(self) -> str:
        from uptrain.report.contents import as_text  # It imports this module.

        return as_text(self)
