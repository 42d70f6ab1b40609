"""What a sweep found, as data, as a table and as a chart."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter, StrMethodFormatter
from pydantic import BaseModel, Field

from uptrain.report.drawing import COLOURS, svg_of
from uptrain.runtime.tables import text_table
from uptrain.settings.numbers import count_in_words
from uptrain.settings.rounding import Rounding

RESULTS, CHART = "sweep.json", "sweep.svg"
ORIGINAL = "original"
_LEAST_KL_DRAWN = 1e-4


class Scores(BaseModel):
    kl: float
    """From the source on held-out prose, in nats a token."""
    answer_kl: float
    """The same at the answers of both drills."""
    recall: tuple[int, int]
    """How many were right, and how many were asked."""
    choices: tuple[int, int]

    @property
    def loss(self) -> float:
        """Counts of so few questions are too noisy to rank by."""
        return self.kl + self.answer_kl


class Candidate(BaseModel):
    kind: str
    options: str
    """What to give `convert`. Empty for the source."""
    rounding: Rounding | None
    cache: float
    """As a share of the source's at 16 bits."""
    parameters: int
    scores: Scores
    requests: int
    """How many of the whole context fit."""
    decode_tokens_per_second: float
    """The roofline, with that many requests."""
    gpu_hours_per_billion_tokens: float
    servers: list[str] = []
    """Those that load a converted model."""

    @property
    def suffix(self) -> str:
        return f" + {self.rounding}" if self.rounding else ""


class Choice(BaseModel):
    cache: float
    options: str
    beaten_by: Rounding | None
    """A rounding of the source's cache that is about as small, and loses less than this closed form."""
    stacked: str | None = None
    """A larger shape with its cache rounded, of which the same is true."""
    servers: list[str] = []


class Sweep(BaseModel):
    format_version: int = 1
    model: str
    context: int
    gpu: str
    candidates: list[Candidate]
    best: list[Choice]
    """For each share that was asked for and has a shape."""
    seconds: int
    commands: list[str] = Field(default=[], exclude=True)
    """One for each of `best`. They and the folders may hold local paths, so they are not stored."""
    out: Path | None = Field(default=None, exclude=True)
    calibration: Path | None = Field(default=None, exclude=True)

    def __str__(self) -> str:
        header = ["Shape", "Cache", "KL", "KL at answers", "Recall", "Choices", "Parameters", "Requests"]
        rows = [
            [
                (each.options or ORIGINAL) + each.suffix,
                f"{each.cache:.1%}",
                *(f"{kl:.3f}" for kl in (each.scores.kl, each.scores.answer_kl)),
                *("{} of {}".format(*counts) for counts in (each.scores.recall, each.scores.choices)),
                count_in_words(each.parameters),
                f"{each.requests:,}",
                f"{each.decode_tokens_per_second:,.0f}",
                f"{each.gpu_hours_per_billion_tokens:,.1f}",
            ]
            for each in self.candidates
        ]
        sections = [
            f"{self.model}, at {self.context:,} tokens. Speed and cost are the roofline of {self.gpu}, kept full.",
            text_table([*header, "Most tokens/s", "GPU-hours for 1B tokens"], rows),
            "Each shape is scored in closed form, and `convert` goes on to improve it by gradient steps.",
        ]
        for choice, command in zip(self.best, self.commands, strict=False):
            lines = [
                f"The best at {100 * choice.cache:g}%, which loads in {', '.join(choice.servers)}:",
                f"  {command}",
            ]
            lines += [f"The original with its cache in {choice.beaten_by} loses less."] * bool(choice.beaten_by)
            lines += [f"With a cache about as small, {choice.stacked} loses less."] * bool(choice.stacked)
            sections.append("\n".join(lines))
        if self.out:
            kept = f" `convert` reuses the calibration, from {self.calibration}." * bool(self.calibration)
            sections.append(f"Wrote {self.out / CHART}.{kept}")
        return "\n\n".join(sections)

    def write_into(self, folder: Path) -> None:
        (folder / RESULTS).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
        (folder / CHART).write_bytes(svg_of(self._draw, inches=(7, 4.5)))

    def _draw(self, axes: Axes) -> None:
        series: dict[str, list[tuple[float, float]]] = {}
        for each in self.candidates[1:]:
            point = each.cache, max(_LEAST_KL_DRAWN, each.scores.loss)
            series.setdefault(each.kind + each.suffix if each.options else "original, rounded", []).append(point)
            if not each.options:
                axes.annotate(str(each.rounding), point, xytext=(5, 4), textcoords="offset points")
        axes.set_prop_cycle(color=COLOURS)
        for name, points in series.items():
            axes.plot(*zip(*sorted(points), strict=True), "o-", label=name)
        axes.set(title=Path(self.model).name, xlabel=f"Cache at {self.context:,} tokens", yscale="log")
        axes.set(ylabel="KL on prose plus KL at answers (lower is better)", xlim=(0, None))
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.legend(frameon=False)
