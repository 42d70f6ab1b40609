"""The charts that the page and W&B both show, as data."""

import statistics
from dataclasses import dataclass

from uptrain.report.results import Results

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    x: str
    y: str
    series: list[tuple[str, Points]]
    logarithmic: bool = False
    top: float | None = None


def charts_of(results: Results) -> list[Chart]:
    """Only those for which there is something to draw."""
    models = results.models
    training: list[tuple[str, Points]] = [(model.label, [*model.training_curve]) for model in models]
    memory: list[tuple[str, Points]] = [
        (model.label, [(tokens, size / 2**20) for tokens, size in model.kv_bytes_by_context]) for model in models
    ]
    # A trained model carries its conversion's errors, which need drawing only once.
    conversions = {tuple(model.layer_errors): model.label for model in reversed(models)}
    errors: list[tuple[str, Points]] = [(label, list(enumerate(each))) for each, label in conversions.items()]
    charts = [
        Chart("training", "Perplexity while uptraining", "Tokens", "Held-out perplexity", training, logarithmic=True),
        Chart("kv_memory", "KV memory of one request", "Context, in tokens", "MiB", memory),
        Chart("layer_error", "Conversion error by layer", "Layer", "Relative error after the layer", errors),
        *_recall_charts(results),
    ]
    return [chart for chart in charts if any(points for _, points in chart.series)]


def _recall_charts(results: Results) -> list[Chart]:
    if "recall" not in results.models[0].scores:
        return []
    charts = []
    for length in sorted({answer.length or 0 for answer in results.models[0].scores["recall"].answers}):
        series = []
        for model in results.models:
            by_depth: dict[float, list[float]] = {}
            for answer in model.scores["recall"].answers:
                if answer.length == length:
                    by_depth.setdefault(100 * (answer.depth or 0), []).append(100 * answer.correct)
            series.append((model.label, [(depth, statistics.mean(each)) for depth, each in sorted(by_depth.items())]))
        axes = "Depth of the fact, % of the prompt", "% recalled"
        charts.append(Chart(f"recall_{length}", f"Recall at {length:,} tokens", *axes, series, top=100))
    return charts
