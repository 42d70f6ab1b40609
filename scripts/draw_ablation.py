"""Draw docs/ablation.svg from the runs that scripts/measure_training.py recorded."""

import json

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, ScalarFormatter
from measuring import EVAL

PREFIX = "EleutherAI/pythia-70m --groups 2 --method "
SHORT_CE = "--loss ce --tokens 32k --learning-rate 8e-6"
# Each colour's first run is the short one. Any second is a long one, drawn dashed.
CURVES = {
    "random, ce": ("#555555", [f"random: {SHORT_CE}"]),
    "first, ce": ("#CC79A7", [f"first: {SHORT_CE}"]),
    "mean, ce": ("#D55E00", [f"mean: {SHORT_CE}", "mean: --loss ce --tokens 400k --learning-rate 1.6e-5"]),
    "mean, distill": ("#E69F00", ["mean: --tokens 32k --learning-rate 8e-6"]),
    "fit, distill": ("#0072B2", ["fit: --tokens 40k", "fit: --tokens 1M"]),
}


def main() -> None:
    runs = json.loads((EVAL / "uptraining.json").read_text())
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(title="pythia-70m, 8 KV heads to 2", xlabel="Tokens", ylabel="Held-out perplexity")
    for label, (colour, names) in CURVES.items():
        for name, style, legend in zip(names, ("o-", "--"), (label, None), strict=False):
            curve = runs[PREFIX + name]["held_out_perplexity"]
            axes.plot(list(map(int, curve)), list(curve.values()), style, color=colour, markersize=3, label=legend)
    axes.set_xscale("symlog", linthresh=10_000, linscale=0.4)
    axes.set_yscale("log")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "uptrain"}):
        figure.savefig(EVAL.parent / "docs/ablation.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
