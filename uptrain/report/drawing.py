"""Draw a chart as SVG."""

import io
from collections.abc import Callable
from functools import partial
from itertools import cycle

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, StrMethodFormatter

from uptrain.report.charts import Chart

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#555555", "#E69F00", "#0072B2", "#009E73", "#D55E00", "#CC79A7", "#56B4E9")
# So that a line which lies on another still shows.
_STYLES = ("o-", "s--", "^:", "D-.")
_LONGEST_LABEL = 48


def svg_of(draw: Callable[..., None], inches: tuple[float, float], panels: int = 1) -> bytes:
    """In the house style. `draw` gets each panel's axes. The same drawing gives the same bytes."""
    # Dollar signs in a model's name are not mathematics.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "uptrain"}):
        figure = Figure(figsize=inches, layout="constrained")
        for axes in figure.subplots(1, panels, squeeze=False).flat:
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
        draw(*figure.axes)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def as_svg(chart: Chart, order: list[str]) -> bytes:
    """`order` gives each label the same colour in every chart."""
    return svg_of(partial(_draw_lines, chart, order), inches=(5, 3.2 + 0.15 * len(order)))


def _draw_lines(chart: Chart, order: list[str], axes: Axes) -> None:
    styles = dict(zip(order, zip(cycle(COLOURS), cycle(_STYLES)), strict=False))
    styles = {label: styles.get(label, styles[order[0]]) for label, _ in chart.series}  # The original's level.
    axes.set(title=chart.title, xlabel=chart.x, ylabel=chart.y)
    drawn = [(label, points) for label, points in chart.series if points]
    lines = [
        axes.plot(*zip(*points, strict=True), styles[label][1], color=styles[label][0], markersize=4)[0]
        for label, points in drawn
    ]
    heights = [y for _, points in drawn for _, y in points]
    if not chart.logarithmic:
        top = chart.top or max(heights) or 1
        axes.set_ylim(-0.04 * top, 1.05 * top)
    elif max(heights) > 10 * min(heights):  # Over less than that, a logarithmic axis has too few labels.
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    else:
        axes.ticklabel_format(axis="y", useOffset=False)
    if chart.doubling:
        lengths = [x for x, _ in drawn[0][1]]
        axes.set_xscale("log", base=2)
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    names = [label if len(label) <= _LONGEST_LABEL else f"…{label[-_LONGEST_LABEL:]}" for label, _ in drawn]
    columns = max(1, min(3, _LONGEST_LABEL // max(map(len, names))))
    axes.figure.legend(lines, names, loc="outside lower center", ncols=columns, frameon=False)
