"""Rewrite the tables of docs/results.md, and its chart, from what scripts/measure/measure_recipe.py recorded."""

import json
import re
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter
from measuring import RESULTS, ROOT

from uptrain.report.drawing import COLOURS, svg_of
from uptrain.report.summary import title_of

DOCS = ROOT / "docs"
FLAGSHIP = "smollm2-1.7b-cpu"
# A table stands between a comment that names its recipe and one that says "end".
TABLE = re.compile(r"<!-- recipe: (\S+) -->\n.*?<!-- end -->", re.DOTALL)

Run = dict[str, Any]


def score_in_words(task: str, score: dict[str, Any] | None) -> str:
    if score is None:
        return "left out"
    value, (low, high) = score["value"], score["interval"]
    if "total" in score:
        return f"{round(value * score['count'])} of {score['count']} ({low:.0%}–{high:.0%})"
    style = ".2f" if task == "kl" else ",.1f" if value < 1000 else ",.0f"
    return f"{value:{style}} ({low:{style}}–{high:{style}})" if value else "0"


def speed_in_words(timed: dict[str, float] | None) -> str:
    if timed is None:
        return ""
    before, after = timed["original_tokens_per_second"], timed["tokens_per_second"]
    style = ".2f" if before < 10 else ".1f"
    return f"{before:{style}} → {after:{style}} ({after / before:.2f}×)"


def table(run: Run) -> str:
    models, minutes = run["models"].values(), {name: step["minutes"] for name, step in run["steps"].items()}
    rows = {
        "KV bytes per token": [f"{model['kv_bytes_per_token']:,}" for model in models],
        "Parameters": [f"{model['parameters'] / 1e6:,.0f}M" for model in models],
    }
    for task in run["models"]["original"]["scores"]:
        rows[title_of(task)] = [score_in_words(task, model["scores"].get(task)) for model in models]
    if timed := run["models"]["fitted"].get("decoding"):
        title = f"Decode tokens/s, {timed['batch']} × {timed['context']:,}"
        rows[title] = [speed_in_words(model.get("decoding")) for model in models]
    rows["Minutes to make"] = ["", *(f"{minutes[name]:.1f}" for name in ("pooled", "fitted", "uptrained"))]
    lines = [["", *run["models"]], ["---"] * (1 + len(models)), *([title, *cells] for title, cells in rows.items())]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) + f"\n\nOn {run['hardware']}."


def with_tables(page: str, runs: dict[str, Run]) -> str:
    return TABLE.sub(lambda found: f"<!-- recipe: {found[1]} -->\n{table(runs[found[1]])}\n<!-- end -->", page)


def draw(run: Run, axes: Axes) -> None:
    labels = [f"{label}\n{model['kv_bytes_per_token'] // 1024} KiB a token" for label, model in run["models"].items()]
    values = [model["scores"]["perplexity"]["value"] for model in run["models"].values()]
    bars = axes.barh(labels, values, color=COLOURS, log=True, zorder=2)
    axes.bar_label(bars, fmt=lambda value: f"{value:,.{int(value < 1000)}f}", padding=4)
    axes.set(title="SmolLM2-1.7B with a quarter of its KV cache", xlim=(1, 20 * max(values)))
    axes.set_xlabel("WikiText-2 perplexity (log scale, lower is better)")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.grid(False)
    axes.invert_yaxis()


if __name__ == "__main__":
    recorded, results = json.loads((RESULTS / "recipes.json").read_text()), DOCS / "results.md"
    results.write_text(with_tables(results.read_text(encoding="utf-8"), recorded), encoding="utf-8")
    (DOCS / "results.svg").write_bytes(svg_of(partial(draw, recorded[FLAGSHIP]), inches=(7, 2.7)))
