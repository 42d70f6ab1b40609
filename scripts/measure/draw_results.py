"""Rewrite the main table of docs/results.md, and its charts, from what scripts/measure/measure_fit.py recorded."""

import json
import re
import statistics
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from measuring import RESULTS, ROOT

from uptrain.report.drawing import COLOURS, svg_of

DOCS = ROOT / "docs"
FLAGSHIP = "SmolLM2-1.7B"
# Each model's rows, with their shares of its cache. The original comes first.
ROWS = {
    FLAGSHIP: {
        "": "100%",
        "--cache 50%": "50%",
        "--cache 25%": "25%",
        "--cache 25%, then 32k tokens": "25%",
        "--groups 8 --widen 4": "25%",
        "--groups 8 --widen 4, then 64k tokens": "25%",
        "--groups 8 --effort quick": "25%",
        "--latent 512 --rope-dim 64 --server vllm": "14%",
        "--latent 512 --rope-dim 64 --server vllm, then 16k tokens": "14%",
        "--latent 512 --rope-dim 64 --server vllm, then 64k tokens": "14%",
        "--cache 12.5% --context 8k": "12.5%",
        "--groups 16 --method mean": "50%",
        "--groups 8 --method mean": "25%",
    },
    "SmolLM2-1.7B-Instruct": {"": "100%", "--cache 25%": "25%", "--groups 8 --method mean": "25%"},
    "SmolLM2-135M": {"": "100%", "--cache 50%": "50%"},
    "pythia-160m": {"": "100%", "--groups 4": "33%", "--groups 4 --widen 4": "33%"},
}
COLUMNS = {
    "WikiText-2": ("wikitext", ",.2f"),
    "Web at 4,096": ("long_web", ".1f"),
    "Recall, of 20": ("recalled_of_20", "d"),
    "GSM8K loss": ("gsm8k_loss", ".3f"),
    "HumanEval loss": ("humaneval_loss", ".3f"),
}
PANELS = {"MMLU": "mmlu_of_1000", "Recall": "recalled_of_20", "GSM8K loss": "gsm8k_loss", "Perplexity": "wikitext"}
TABLE = re.compile(r"(?<=<!-- table -->\n).*?(?=\n<!-- end -->)", re.DOTALL)

Run = dict[str, Any]


def run_of(runs: dict[str, Run], model: str, options: str = "") -> Run:
    return next((run for key, run in runs.items() if key.split("/", 1)[1] == f"{model} {options}".strip()), {})


def curves(runs: dict[str, Run]) -> dict[str, dict[int, Run]]:
    """Each of the flagship's shapes, by its thousands of training tokens."""
    found: dict[str, dict[int, Run]] = {}
    for options in filter(None, ROWS[FLAGSHIP]):
        shape, _, thousands = options.removesuffix("k tokens").partition(", then ")
        found.setdefault(shape, {})[int(thousands or 0)] = run_of(runs, FLAGSHIP, options)
    return found


def mmlu_in_words(run: Run, original: Run) -> str:
    """The share of the original's score that is kept has a 95% interval, paired by question."""
    if "mmlu_marks" not in run:
        return ""
    ours, theirs = ([int(mark) for mark in each["mmlu_marks"]] for each in (run, original))
    margin = 1.96 * statistics.stdev(a - b for a, b in zip(ours, theirs, strict=True)) * len(ours) ** 0.5
    kept = f" ({sum(ours) / sum(theirs):.0%} ± {100 * margin / sum(theirs):.0f})"
    return f"{statistics.mean(ours):.1%}" + kept * (run is not original)


def with_table(page: str, runs: dict[str, Run]) -> str:
    header = ["Model", "Options", "Cache", *COLUMNS, "MMLU (kept)"]
    lines = [header, ["---"] * len(header)]
    for model, rows in ROWS.items():
        for number, (options, cache) in enumerate(rows.items()):
            run, name = run_of(runs, model, options), re.sub(r"^[^,]+", r"`\g<0>`", options) or "original"
            scores = [format(run[key], style) if key in run else "" for key, style in COLUMNS.values()]
            lines.append([model * (not number), name, cache, *scores, mmlu_in_words(run, run_of(runs, model))])
    return TABLE.sub(lambda _: "\n".join(f"| {' | '.join(cells)} |" for cells in lines), page)


def draw(runs: dict[str, Run], axes: Axes) -> None:
    original = run_of(runs, FLAGSHIP)
    drawn = {shape: curve[0] for shape, curve in curves(runs).items() if "mmlu_of_1000" in curve[0]}
    powers = {"MMLU": ("mmlu_of_1000", 1), "Recall": ("recalled_of_20", 1), "Perplexity, inverted": ("wikitext", -1)}
    places = np.arange(len(drawn))
    for offset, (label, (key, power)) in enumerate(powers.items()):
        kept = [(run[key] / original[key]) ** power for run in drawn.values()]
        bars = axes.barh(places + (offset - 1) / 4, kept, 1 / 4, color=COLOURS[offset], label=label, zorder=2)
        axes.bar_label(bars, fmt="{:.0%}", padding=3, fontsize=8)
    axes.set_yticks(places, [f"{ROWS[FLAGSHIP][name]} of the cache\n{name.split(' --server')[0]}" for name in drawn])
    axes.set(title=f"{FLAGSHIP}: shares of its scores that a fit keeps", xlim=(0, 1.1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.grid(False)
    axes.invert_yaxis()
    axes.legend(frameon=False, ncols=3, loc="upper center", bbox_to_anchor=(0.4, -0.08))


def draw_curves(runs: dict[str, Run], *panels: Axes) -> None:
    original = run_of(runs, FLAGSHIP)
    trained = {shape: curve for shape, curve in curves(runs).items() if len(curve) > 1}
    for axes, (title, key) in zip(panels, PANELS.items(), strict=True):
        for colour, (shape, curve) in zip(COLOURS[1:], trained.items(), strict=False):
            points = {tokens: run[key] / original[key] for tokens, run in curve.items() if key in run}
            axes.plot(points.keys(), points.values(), "o-", color=colour, label=shape.split(" --server")[0])
        axes.axhline(1, color=COLOURS[0], linestyle=":", label="original")
        axes.set(title=title, xlabel="Training tokens")
        axes.xaxis.set_major_formatter("{x:g}k")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.figure.legend(*axes.get_legend_handles_labels(), frameon=False, ncols=4, loc="outside lower center")


if __name__ == "__main__":
    recorded, results = json.loads((RESULTS / "fit.json").read_text()), DOCS / "results.md"
    results.write_text(with_table(results.read_text(encoding="utf-8"), recorded), encoding="utf-8")
    (DOCS / "results.svg").write_bytes(svg_of(partial(draw, recorded), inches=(7, 4)))
    (DOCS / "uptraining.svg").write_bytes(svg_of(partial(draw_curves, recorded), (9, 3), len(PANELS)))
