"""report.html: one file that needs no network."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from uptrain.report.results import TITLES, Results


def render_page(results: Results) -> str:
    environment = Environment(
        loader=PackageLoader("uptrain.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template("page.html").render(results=results, titles=TITLES)
