"""Write the report of a folder, or any page, as one HTML file with plotly.js inside it."""

import base64
import gzip
import hashlib
import io
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.report.page import ReportPage
from loadgen_harness.client_events import is_client_run
from loadgen_harness.console import say, warn
from loadgen_harness.curve import Curve
from loadgen_harness.errors import SetupError
from loadgen_harness.files import replacing
from loadgen_harness.folder import REPORT, is_curve, is_experiment, is_run, is_series
from loadgen_harness.stored import read_json

_ASSETS = Path(__file__).with_name("assets")
_DEEPEST_RUN = 3
"""A run of an experiment is in VARIANT/REPEAT/LEVEL."""
_PIECE = 3 * 2**14
"""A multiple of 3, so that base64 pads only the last."""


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
    elif is_curve(folder):
        from harness.report.curve_page import curve_page

        page = curve_page(read_json(folder / Curve.FILE, Curve))
    elif is_client_run(folder):
        page = run_page(open_run(folder))
    elif is_series(folder):
        from harness.report.series_page import series_page

        page = series_page(folder)
    else:
        page = run_page(open_run(folder)) if is_run(folder) else log_page(folder)
    above = folder.absolute().parents[:_DEEPEST_RUN]
    series = next(filter(is_experiment, above), folder.absolute().parent)
    shares = not alone and (is_series(series) or is_curve(series))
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
    parts = _template().generate(page=page, library_page=library_page)
    # Half a surrogate pair is legal in JSON, and not in UTF-8.
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(part.encode(errors="replace") for part in parts)
        file.write(b"\n")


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
    with plotly.open("rb") as file:
        digests = hashlib.sha256(script.encode()), hashlib.file_digest(file, "sha256")
    assets = {
        "style": style,
        "script": script,
        "plotly": cache(lambda: _packed(plotly)),
        "allowed_scripts": " ".join(_policy_hash(each.digest()) for each in digests),
    }
    return environment.from_string(html, globals=assets)


def _plotly_js() -> Path:
    """Find plotly.js in the Python package without importing it, which is slow."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise SetupError("reports are drawn with plotly, which is missing: pip install plotly")
    return Path(spec.origin).with_name("package_data") / "plotly.min.js"


def _packed(path: Path) -> list[str]:
    """Compress a file, and return it as base64. Both go in pieces, which saves memory."""
    packed = io.BytesIO()
    with path.open("rb") as file, gzip.GzipFile("", "wb", 1, packed, mtime=0) as packing:
        shutil.copyfileobj(file, packing)
    packed.seek(0)
    return [base64.b64encode(piece).decode() for piece in iter(lambda: packed.read(_PIECE), b"")]


def _policy_hash(digest: bytes) -> str:
    return f"'sha256-{base64.b64encode(digest).decode()}'"
