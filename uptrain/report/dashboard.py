"""An evaluation's tables and charts in W&B."""

from typing import Any

from uptrain.errors import one_line
from uptrain.report import summary
from uptrain.report.charts import charts_of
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
    blocks: list[Any] = [reports.P(summary.headline(results)), grid, *map(reports.P, summary.method_notes(results))]
    return reports.Report(run.project, run.entity, title=f"uptrain: {results.models[-1].label[-80:]}", blocks=blocks)


def _tables(results: Results) -> dict[str, summary.Table]:
    tables = {
        "scores": summary.scores_table(results, intervals=True),
        "changes": summary.changes_table(results),
        "flipped": summary.flips_table(results),
    }
    return {name: table for name, table in tables.items() if table.rows}
