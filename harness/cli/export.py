"""`loadgen-harness export`."""

import argparse

from loadgen_harness.arguments import path
from loadgen_harness.console import show
from loadgen_harness.errors import Exit, SetupError

EXAMPLES = """\
examples:
  loadgen-harness export runs/qwen --output requests.csv
  loadgen-harness export runs/qwen --format vllm --output qwen.json"""

_FORMATS = {".csv": "csv", ".parquet": "parquet", ".json": "vllm"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=path, metavar="RUN_DIR", help="the folder of one run")
    parser.add_argument(
        "--format",
        choices=_FORMATS.values(),
        help="a row for each request, or the JSON of `vllm bench serve --save-detailed` "
        "(default: by the suffix of --output)",
    )
    parser.add_argument(
        "--output", type=path, required=True, metavar="FILE", help="the file to write"
    )


def run(args: argparse.Namespace) -> Exit:
    from harness.results.export import export

    by_suffix = _FORMATS.get(args.output.suffix.lower())
    if not (kind := args.format or by_suffix):
        raise SetupError(f"{args.output} ends in none of {', '.join(_FORMATS)}. Give --format.")
    if by_suffix not in (None, kind):
        raise SetupError(f"{args.output} is no name for --format {kind}. Change its suffix.")
    export(args.run_dir, kind, args.output)
    show(str(args.output))
    return Exit.VALID
