"""`loadgen-harness report`."""

import argparse
from pathlib import Path

from loadgen_harness.arguments import path
from loadgen_harness.console import show
from loadgen_harness.errors import Exit, SetupError

EXAMPLES = """\
examples:
  loadgen-harness report runs/qwen
  loadgen-harness report other/Server/performance/run_1 --output theirs.html"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir",
        type=path,
        metavar="RUN_DIR",
        help="the folder of a run, a peak search, a sweep or LoadGen's logs",
    )
    parser.add_argument(
        "--output", type=html_path, metavar="FILE.html", help="(default: RUN_DIR/report.html)"
    )
    parser.add_argument("--title", metavar="TEXT", help="the page's heading (default: the run's)")


def html_path(text: str) -> Path:
    """Require an .html name, so that a typo cannot overwrite a run's result."""
    if (file := path(text)).suffix.lower() not in (".html", ".htm"):
        raise argparse.ArgumentTypeError(f"needs a name that ends in .html, not {text!r}")
    return file


def run(args: argparse.Namespace) -> Exit:
    from harness.report.writing import write_report
    from loadgen_harness.folder import find_runs

    folders = find_runs(args.run_dir)
    if args.output and len(folders) > 1:
        raise SetupError(f"--output takes one run. Name {' or '.join(map(str, folders))}.")
    for folder in folders:
        show(str(write_report(folder, args.output, title=args.title)))
    return Exit.VALID
