"""Write the report of a folder, or any page, as one HTML file with plotly.js inside it."""

import base64
import gzip
import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.report.page import ReportPage
from loadgen_harness.console import say, warn
from loadgen_harness.errors import SetupError
from loadgen_harness.files import write_lines
from loadgen_harness.folder import REPORT, is_experiment, is_run, is_series

_ASSETS = Path(__file__).with_name("assets")
_DEEPEST_RUN = 3
"""A run of an experiment is in VARIANT/REPEAT/LEVEL."""


def write_report(
    folder: Path, output: Path | None = None, *, title: str | None = None, alone: bool = True
) -> Path:
    """Write a folder's page. Unless `alone`, a run in a series uses that page's plotly.js."""
    # Imported here, so that a run does not load numpy and jinja2 before it has ended.
    from harness.report.log_page import log_page
    from harness.report.run_page import run_page
    from harness.results.stored_run import open_run

    if is_experiment(folder):
        from harness.report.experiment_page import experiment_page

        page = experiment_page(folder)
    elif is_series(folder):
        from harness.report.series_page import series_page

        page = series_page(folder)
    else:
        page = run_page(open_run(folder)) if is_run(folder) else log_page(folder)
    above = folder.absolute().parents[:_DEEPEST_RUN]
    series = next(filter(is_experiment, above), folder.absolute().parent)
    shares = not alone and is_series(series)
    if shares and not (series / REPORT).exists():
        write_report(series)
    library_page = "../" * (above.index(series) + 1) + REPORT if shares else ""
    write_html(page.titled(title), output := output or folder / REPORT, library_page)
    return output


def report_after_run(folder: Path) -> None:
    """Write a saved run's report. A failure only warns, so that the exit status is the run's."""
    try:
        say(f"Report: {write_report(folder, alone=False)}")
    except Exception as error:
        cause = str(error).rstrip(".") or type(error).__name__
        warn(f"the run is saved, but not its report: {cause}. `loadgen-harness report` tries again")


def write_html(page: ReportPage, path: Path, library_page: str = "") -> None:
    html = _template().render(page=page, library_page=library_page)
    # Half a surrogate pair is legal in JSON, and not in UTF-8.
    write_lines([html.encode(errors="replace").decode()], path)


@cache
def _template() -> Any:
    from jinja2 import Environment, StrictUndefined

    html, style, script = (
        (_ASSETS / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js")
    )
    plotly = _plotly_js()
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["kind"] = lambda block: type(block).__name__
    assets = {
        "style": style,
        "script": script,
        "plotly": cache(lambda: base64.b64encode(gzip.compress(plotly, 1, mtime=0)).decode()),
        "allowed_scripts": " ".join(map(_policy_hash, (script.encode(), plotly))),
    }
    return environment.from_string(html, globals=assets)


def _plotly_js() -> bytes:
    """Read plotly.js from the Python package without importing it, which is slow."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise SetupError("reports are drawn with plotly, which is missing: pip install plotly")
    return (Path(spec.origin).with_name("package_data") / "plotly.min.js").read_bytes()


def _policy_hash(script: bytes) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'"
