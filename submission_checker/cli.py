"""The `check` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from loadgen_harness import arguments
from loadgen_harness.benchmarks import LATEST_ROUND, ROUNDS
from loadgen_harness.console import say, show
from loadgen_harness.errors import Exit, SetupError

DESCRIPTION = "Check an MLPerf Inference submission tree, from any harness."
_EXAMPLES = """\
examples:
  python -m submission_checker --input submission --version v6.0
  python -m submission_checker --input submission --strict --csv summary.csv --junit junit.xml

exit status:
  0 the tree passes, 1 it does not, 2 a bad flag or a report that cannot be written"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--input",
        required=True,
        type=arguments.path,
        metavar="DIR",
        help="holds closed/ or open/, or is an Endpoints bundle",
    )
    add(
        "--version",
        type=lambda name: "v" + name.lower().removeprefix("v"),
        choices=list(ROUNDS),
        default=LATEST_ROUND,
        help="the round (default: %(default)s)",
    )
    add(
        "--endpoints-checker",
        metavar="COMMAND",
        help="MLCommons' checker, for an Endpoints bundle (default: endpoints-submission-cli)",
    )
    add("--strict", action="store_true", help="fail on suspicious findings too")
    add("--json", type=arguments.path, metavar="FILE", help="write the results and the findings")
    add("--csv", type=arguments.path, metavar="FILE", help="write the official summary table")
    add("--junit", type=arguments.path, metavar="FILE", help="write a test case for each result")
    add(
        "--annotations",
        action=argparse.BooleanOptionalAction,
        default=os.environ.get("GITHUB_ACTIONS") == "true",
        help="print GitHub annotations (default: in GitHub Actions)",
    )


def run(args: argparse.Namespace) -> int:
    from submission_checker import endpoints_bundle, files, reports, tree

    if not files.is_folder(args.input):
        return _refuse(f"--input {args.input} is not a folder. Name the one that holds closed/")
    outputs = {
        "--json": (args.json, reports.as_json),
        "--junit": (args.junit, reports.as_junit),
        "--csv": (args.csv, lambda report, _: reports.as_csv(report)),
    }
    written = [path for path, _ in outputs.values() if path]
    if len({path.absolute() for path in written}) < len(written):
        return _refuse("--json, --junit and --csv each need a file of their own")

    if not endpoints_bundle.find_bundles(args.input):
        if args.endpoints_checker:
            return _refuse(f"{args.input} holds no Endpoints bundle. Leave out --endpoints-checker")
        report = tree.check_tree(args.input, args.version, ignore=written)
    elif args.csv:
        return _refuse("--csv writes the table of MLPerf Inference. For a bundle, give --json")
    else:
        try:
            report = endpoints_bundle.check_bundles(args.input, args.endpoints_checker)
        except SetupError as error:
            return _refuse(str(error).rstrip("."))
    status = Exit.VALID if report.passed(args.strict) else Exit.NOT_VALID
    for flag, (path, render) in outputs.items():
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(render(report, args.strict).encode(errors="backslashreplace"))
        except OSError as error:
            status = _refuse(f"cannot write {path}: {error.strerror}. Check {flag}")
    annotations = reports.as_annotations(report, args.strict) if args.annotations else ""
    text = annotations + reports.as_text(report, args.strict)
    encoding = sys.stdout.encoding or "utf-8"
    show(text.encode(encoding, "backslashreplace").decode(encoding))
    return status


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.Parser(
        prog="python -m submission_checker", description=DESCRIPTION, epilog=_EXAMPLES
    )
    add_arguments(parser)
    try:
        return run(parser.parse_args(argv))
    except KeyboardInterrupt:
        return Exit.INTERRUPTED


def _refuse(message: str) -> Exit:
    say(f"error: {message}.")
    return Exit.COULD_NOT_START
