"""`python -m accuracy`, which is also `loadgen-harness score`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from accuracy.errors import ScoringError
from accuracy.formats import format_score
from accuracy.run import score_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir",
        type=Path,
        metavar="RUN_DIR",
        help="the folder of an accuracy run, or of a run with --mode both",
    )


def run(args: argparse.Namespace) -> int:
    try:
        score = score_run(args.run_dir)
    except ScoringError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(format_score(score))
    return 1 if score.problems else 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m accuracy", description="Score an accuracy run and write its accuracy.txt."
    )
    add_arguments(parser)
    try:
        return run(parser.parse_args(argv))
    except KeyboardInterrupt:
        return 130
