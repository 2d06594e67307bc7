"""`loadgen-harness compare`."""

import argparse
import re
from pathlib import Path

from harness.cli.report import html_path
from loadgen_harness.arguments import path
from loadgen_harness.console import show
from loadgen_harness.errors import Exit, SetupError
from loadgen_harness.flags import PositiveOrZero, argument_type

EXAMPLES = """\
examples:
  loadgen-harness compare runs/mtp-0 runs/mtp-3
  loadgen-harness compare runs/main runs/branch --fail-on-regression 5 --markdown summary.md
  loadgen-harness compare sweeps/main sweeps/branch --fail-on-regression 5 --junit gate.xml
  loadgen-harness compare sweeps/mtp-0 sweeps/mtp-3 --html curves.html

exit status:
  0 no regression, 1 a regression, 2 could not compare"""
_RUN_FILES = re.compile(
    r"(result|scores|resume|submit|peak|sweep|experiment|telemetry|mlperf_log_\w+)\.json"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("baseline", type=path, metavar="RUN_DIR", help="the baseline")
    parser.add_argument(
        "others", type=path, nargs="+", metavar="RUN_DIR", help="the runs to compare with it"
    )
    parser.add_argument(
        "--fail-on-regression",
        type=lambda text: argument_type(PositiveOrZero)(text.removesuffix("%")),
        metavar="PERCENT",
        help="exit with 1 if a run is worse by more than this, and beyond noise",
    )
    parser.add_argument(
        "--allow-different-work",
        action="store_true",
        help="let --fail-on-regression judge runs whose data, lengths or load differ",
    )
    parser.add_argument("--title", metavar="TEXT", help="the heading of the comparison")
    parser.add_argument(
        "--markdown",
        type=_markdown_path,
        metavar="FILE.md",
        help="also write the comparison as Markdown",
    )
    parser.add_argument(
        "--html", type=html_path, metavar="FILE.html", help="also write it as an HTML page"
    )
    parser.add_argument(
        "--json", type=_json_path, metavar="FILE.json", help="also write it as JSON"
    )
    parser.add_argument(
        "--junit",
        type=_junit_path,
        metavar="FILE.xml",
        help="write the checks of --fail-on-regression as JUnit test cases",
    )


def _markdown_path(text: str) -> Path:
    """Refuse a name that a run's own file could have. CI systems use names with no suffix."""
    if (file := path(text)).suffix.lower() not in ("", ".md", ".markdown"):
        raise argparse.ArgumentTypeError(f"needs a name such as summary.md, not {text!r}")
    return file


def _json_path(text: str) -> Path:
    from loadgen_harness.folder import is_run, is_series

    if (file := path(text)).suffix.lower() != ".json":
        raise argparse.ArgumentTypeError(f"needs a name that ends in .json, not {text!r}")
    if _RUN_FILES.fullmatch(file.name) and (is_run(file.parent) or is_series(file.parent)):
        raise argparse.ArgumentTypeError(f"{text} is the name of a run's own file. Choose another")
    return file


def _junit_path(text: str) -> Path:
    if (file := path(text)).suffix.lower() != ".xml":
        raise argparse.ArgumentTypeError(f"needs a name that ends in .xml, not {text!r}")
    return file


def run(args: argparse.Namespace) -> Exit:
    from harness.compare.comparison import compare
    from harness.compare.gate import check_baseline, judge
    from harness.compare.machine_output import as_json, as_junit
    from harness.compare.pages import comparison_page, sweeps_page, with_charts
    from harness.compare.repeats import pool_repeats, read_repeated
    from harness.compare.sides import read_levels, read_sides, read_sweeps
    from harness.compare.work import check_same_work
    from harness.report.text import as_markdown, as_terminal
    from harness.report.writing import write_html
    from loadgen_harness.files import write_lines

    folders, percent = [args.baseline, *args.others], args.fail_on_regression
    if percent is None and (args.junit or args.allow_different_work):
        flag = "--junit" if args.junit else "--allow-different-work"
        raise SetupError(f"{flag} needs --fail-on-regression PERCENT.")
    if repeated := read_repeated(folders, for_gate=percent is not None):
        sweeps, groups = repeated.sweeps, repeated.groups
    else:
        sweeps = read_sweeps(folders)
        groups = read_levels(folders, sweeps) if sweeps else [read_sides(folders)]
    if percent is not None:
        check_baseline(args.baseline, groups[0], sweeps)
        if not args.allow_different_work:
            check_same_work(groups, sweeps)
    comparisons = [compare(side, base) for base, *others in groups for side in others]
    comparisons = pool_repeats(comparisons)
    gate = None if percent is None else judge(comparisons, sweeps, percent)
    page = sweeps_page(sweeps, comparisons, gate) if sweeps else comparison_page(comparisons, gate)
    page = page.titled(args.title)
    show(as_terminal(page))
    if args.markdown:
        write_lines([as_markdown(page)], args.markdown)
    if args.html:
        write_html(page if sweeps else with_charts(page, comparisons), args.html)
    if args.json:
        write_lines([as_json(comparisons, gate)], args.json)
    if args.junit and gate:
        write_lines([as_junit(gate)], args.junit)
    return Exit.NOT_VALID if gate and gate.messages("failed") else Exit.VALID
