"""report.html: one file that needs no network."""

import re
from base64 import b64encode

from jinja2 import Environment, PackageLoader, StrictUndefined

from uptrain.report import details, summary, verdict
from uptrain.report.charts import charts_of
from uptrain.report.contents import tables_of
from uptrain.report.drawing import as_svg
from uptrain.report.results import Results
from uptrain.report.summary import Table

# In characters. A longer part of a name doesn't fit a phone's screen, and so has to break.
_LONGEST_WHOLE_PART = 32
_CELL_PADDING = 3


def render_page(results: Results) -> str:
    labels = [model.label for model in results.models]
    images = [(chart.title, b64encode(as_svg(chart, labels)).decode()) for chart in charts_of(results)]
    environment = Environment(
        loader=PackageLoader("uptrain.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.globals |= {"summary": summary, "verdict": verdict, "details": details}
    environment.globals |= {"parts_of": _parts_of, "least_width": _least_width}
    return environment.get_template("page.html").render(results=results, tables=tables_of(results), images=images)


def _parts_of(text: str) -> list[tuple[str, bool]]:
    """A line may break after a slash or a space, but not at a name's hyphens. Each part says if it stays whole."""
    return [(part, len(part) <= _LONGEST_WHOLE_PART) for part in re.split(r"(?<=[/ ])(?!\+ )(?<!\+ )", text) if part]


def _least_width(table: Table) -> int:
    """In characters. Where there is less room, each row becomes a block, so that no column is cut off."""

    def width(cell: str) -> int:
        return max((min(len(part.strip()), _LONGEST_WHOLE_PART) for part, _ in _parts_of(cell)), default=0)

    return sum(max(map(width, column)) + _CELL_PADDING for column in zip(table.header, *table.rows, strict=True))
