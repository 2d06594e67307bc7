"""The command line of `serve`. Importing it loads nothing heavy."""

import argparse
import sys
from collections.abc import Sequence

from mtp_engine.flags import add_engine_flags, count, filled

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUMMARY = "serve the engine over the OpenAI API"
EXAMPLES = """\
examples:
  loadgen-harness serve
  loadgen-harness serve --model Qwen/Qwen3-0.6B --host 0.0.0.0 --api-key "$KEY"
  loadgen-harness serve --enable-return-hidden-states"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add(
        "--model",
        type=filled,
        default=DEFAULT_MODEL,
        metavar="NAME|DIR",
        help="(default: %(default)s)",
    )
    add("--host", type=filled, default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=count(0, 65535), default=8000, help="0 is any free one (default: 8000)")
    add("--api-key", type=filled, metavar="KEY", help="every route but /health then needs it")
    add(
        "--enable-return-hidden-states",
        action="store_true",
        help="let requests ask for return_hidden_states",
    )
    add(
        "--max-queue-length",
        type=count(0),
        default=8192,
        metavar="N",
        help="choices that may wait beyond a full batch; more get HTTP 429 (default: %(default)s)",
    )
    add(
        "--drain-timeout",
        type=count(0),
        default=60,
        metavar="SECONDS",
        help="after SIGTERM, the time that open requests have to end (default: %(default)s)",
    )
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    import uvloop

    from mtp_engine.server.errors import StartError
    from mtp_engine.server.lifecycle import serve

    try:
        return uvloop.run(serve(args))
    except StartError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m mtp_engine",
        description=f"The same as `loadgen-harness serve`: {SUMMARY}.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_arguments(parser)
    try:
        return run(parser.parse_args(argv))
    except KeyboardInterrupt:
        return 130
