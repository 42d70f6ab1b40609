"""report.html: one file that needs no network."""

from base64 import b64encode

from jinja2 import Environment, PackageLoader, StrictUndefined

from uptrain.report import summary
from uptrain.report.charts import charts_of
from uptrain.report.drawing import as_svg
from uptrain.report.results import LOSS, Results


def render_page(results: Results) -> str:
    labels = [model.label for model in results.models]
    images = [(chart.title, b64encode(as_svg(chart, labels)).decode()) for chart in charts_of(results)]
    environment = Environment(
        loader=PackageLoader("uptrain.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template("page.html").render(results=results, summary=summary, images=images, loss=LOSS)
