"""An evaluation's tables and charts in W&B."""

from typing import Any

from uptrain.errors import one_line
from uptrain.report import summary, verdict
from uptrain.report.charts import charts_of
from uptrain.report.contents import tables_of
from uptrain.report.results import Results
from uptrain.report.tracking import wandb  # From there, so that its error reporting is off.
from uptrain.runtime.progress import log


def log_results(run: wandb.Run, results: Results) -> None:
    figures = ["kv_bytes_per_token", *results.models[0].scores]
    rows = [[m.label, m.kv_bytes_per_token, *(score.value for score in m.scores.values())] for m in results.models]
    comparison = wandb.Table(columns=["model", *figures], data=rows)
    panels: dict[str, Any] = {"comparison": comparison}
    panels |= {name: wandb.plot.bar(comparison, "model", name, title=name) for name in figures}
    panels |= {name: wandb.Table(columns=[*each.header], data=each.rows) for name, each in _tables(results).items()}
    for chart in charts_of(results):
        points = [[label, x, y] for label, series in chart.series for x, y in series]
        table = wandb.Table(columns=["model", chart.x, chart.y], data=points)
        panels[chart.name] = wandb.plot.line(table, chart.x, chart.y, stroke="model", title=chart.title)
    run.log(panels)
    run.summary.update(
        {f"{label}/{name}": value for label, *row in rows for name, value in zip(figures, row, strict=True)}
    )
    run.summary["verdict"] = verdict.headline(results)
    if not (run.offline or run.disabled):
        try:
            log.info("Saved a W&B report: %s", report_of(run, results).save().url)
        except Exception as error:  # Its client raises many types, and the run itself is already logged.
            log.warning("The W&B report could not be saved: %s", one_line(error))


def report_of(run: wandb.Run, results: Results) -> Any:
    import wandb_workspaces.reports.v2 as reports  # Slow to import, and needed only online.

    runs = f"Metric('Group') == {run.group!r}" if run.group else f"Metric('ID') == {run.id!r}"
    lines = [
        reports.CustomChart.from_table(
            f"{chart.name}_table",
            chart_fields={"x": chart.x, "y": chart.y, "stroke": "model"},
            chart_strings={"title": chart.title},
        )
        for chart in charts_of(results)
    ]
    for line in lines:
        line.chart_name = "wandb/line/v0"
    tables = [reports.WeavePanelSummaryTable(table_name=name) for name in _tables(results)]
    grid = reports.PanelGrid(runsets=[reports.Runset(run.entity, run.project, filters=runs)], panels=[*tables, *lines])
    opening = [
        verdict.headline(results),
        *verdict.findings(results),
        verdict.reach_note(results),
        verdict.gate(results),
    ]
    blocks: list[Any] = [
        *(reports.P(str(each)) for each in opening if each),
        grid,
        *map(reports.P, summary.method_notes(results)),
    ]
    return reports.Report(run.project, run.entity, title=f"uptrain: {results.judged.label[-80:]}", blocks=blocks)


def _tables(results: Results) -> dict[str, summary.Table]:
    """The page opens with cards, which here are a table too."""
    rows = [[each.title, each.figure, each.detail] for each in verdict.findings(results)]
    rows += [["Length", "", note] for note in filter(None, [verdict.reach_note(results)])]
    return ({"findings": summary.Table(["Finding", "Figure", "Detail"], rows)} if rows else {}) | tables_of(results)
