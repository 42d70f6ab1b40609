"""The charts that the page and W&B both show, as data."""

from dataclasses import dataclass

from uptrain.report.details import perplexity_by_position, recall_by_depth, recall_by_length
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
    doubling: bool = False
    """Whether x is a length that grows by factors of two."""


def charts_of(results: Results) -> list[Chart]:
    """Only those for which there is something to draw."""
    models = results.models
    memory: list[tuple[str, Points]] = [
        (model.label, [(tokens, size / 2**20) for tokens, size in model.kv_bytes_by_context]) for model in models
    ]
    # A trained model carries its conversion's errors, which need drawing only once.
    conversions = {tuple(model.layer_errors): model.label for model in reversed(models)}
    errors: list[tuple[str, Points]] = [(label, list(enumerate(each))) for each, label in conversions.items()]
    charts = [
        *_position_charts(results),
        *_recall_charts(results),
        _training_chart(results),
        Chart("kv_memory", "KV memory of one request", "Context, in tokens", "MiB", memory),
        Chart("layer_error", "Conversion error by layer", "Layer", "Relative error after the layer", errors),
    ]
    return [chart for chart in charts if any(points for _, points in chart.series)]


def _training_chart(results: Results) -> Chart:
    """Each run has a held-out text of its own, so the original's level is drawn for each."""
    trained = [model for model in results.models if model.training_curve]
    series: list[tuple[str, Points]] = [
        (
            "original" if len(trained) == 1 else f"original, on the text of {model.label}",
            [(model.training_curve[end][0], model.teacher_perplexity) for end in (0, -1)],
        )
        for model in trained
        if model.teacher_perplexity
    ]
    series += [(model.label, [*model.training_curve]) for model in trained]
    return Chart("training", "Perplexity while uptraining", "Tokens", "Held-out perplexity", series, logarithmic=True)


def _position_charts(results: Results) -> list[Chart]:
    """Some passages are harder than others, which the ratio to the first model's perplexity cancels."""
    curves = [(model.label, perplexity_by_position(model)) for model in results.models]
    first, x = curves[0][1], "Position in the text, in tokens"
    plain: list[tuple[str, Points]] = [(label, [*curve.items()]) for label, curve in curves]
    ratios: list[tuple[str, Points]] = [
        (label, [(position, each / first[position]) for position, each in curve.items()]) for label, curve in curves
    ]
    return [
        Chart("position", "Perplexity by position", x, "Perplexity", plain, logarithmic=True),
        Chart("position_ratio", "Perplexity over the first model's", x, "Ratio", ratios * (len(curves) > 1), True),
    ]


def _recall_charts(results: Results) -> list[Chart]:
    if not (longest := max(recall_by_length(results.models[0]), default=0)):
        return []
    by_length: list[tuple[str, Points]] = [
        (model.label, [(length, 100 * share) for length, share in recall_by_length(model).items()])
        for model in results.models
    ]
    by_depth: list[tuple[str, Points]] = [
        (model.label, [(100 * depth, 100 * share) for depth, share in recall_by_depth(model, longest).items()])
        for model in results.models
    ]
    depth = "Depth of the fact, % of the prompt"
    return [
        Chart(
            "recall_length", "Recall by length", "Prompt, in tokens", "% recalled", by_length, top=100, doubling=True
        ),
        Chart("recall_depth", f"Recall at {longest:,} tokens", depth, "% recalled", by_depth, top=100),
    ]
