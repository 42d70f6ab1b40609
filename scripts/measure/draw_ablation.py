"""Draw docs/ablation.svg from the runs that scripts/measure/measure_training.py recorded."""

import json

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, ScalarFormatter
from measuring import RESULTS, ROOT

from uptrain.report.drawing import COLOURS, svg_of

PREFIX = "EleutherAI/pythia-70m --groups 2 --method "
SHORT_CE = "--loss ce --tokens 32k --learning-rate 8e-6"
# Each label's first run is the short one. Any second is a long one, drawn dashed.
CURVES = {
    "random, ce": [f"random: {SHORT_CE}"],
    "first, ce": [f"first: {SHORT_CE}"],
    "mean, ce": [f"mean: {SHORT_CE}", "mean: --loss ce --tokens 400k --learning-rate 1.6e-5"],
    "mean, distill": ["mean: --tokens 32k --learning-rate 8e-6"],
}


def draw(axes: Axes) -> None:
    runs = json.loads((RESULTS / "uptraining.json").read_text())
    axes.set(title="pythia-70m, 8 KV heads to 2", xlabel="Tokens", ylabel="Held-out perplexity")
    for (label, names), colour in zip(CURVES.items(), COLOURS, strict=False):
        for name, style, legend in zip(names, ("o-", "--"), (label, None), strict=False):
            curve = runs[PREFIX + name]["held_out_perplexity"]
            axes.plot(list(map(int, curve)), list(curve.values()), style, color=colour, markersize=3, label=legend)
    axes.set_xscale("symlog", linthresh=10_000, linscale=0.4)
    axes.set_yscale("log")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.legend(frameon=False)


if __name__ == "__main__":
    (ROOT / "docs/ablation.svg").write_bytes(svg_of(draw, inches=(7, 4)))
