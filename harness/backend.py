"""The backend's flags, and the backend that they make."""

import argparse

from backends import Backend
from harness.flags import name, number, whole


def add_backend_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("backend").add_argument
    add("--backend", choices=("local",), default="local", help="local: the built-in engine")
    add(
        "--stall-timeout",
        type=number(0.001),
        default=300.0,
        metavar="SECONDS",
        help="fail when requests wait this long without any of them getting a token (default: 300)",
    )


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument
    add("--max-batch-size", type=whole(1), metavar="N", help="the most requests in one step")
    add("--context-length", type=whole(1), metavar="N", help="room for a prompt and its reply")
    add("--threads", type=whole(1), metavar="N", help="(default: the cores that we may use)")
    add(
        "--speculative-steps",
        type=whole(0, 64),
        metavar="K",
        help="tokens to draft in each step; 0 is off "
        "(default: 3 if the model has a draft head, and fewer in a large batch)",
    )
    add(
        "--draft-head",
        type=name,
        metavar="DIR",
        help="an MTP layer or EAGLE-3 head (default: the model's own, or one shipped for it)",
    )
    add(
        "--delayed-sampling",
        action=argparse.BooleanOptionalAction,
        help="launch each step before reading the last one's tokens (default: off on a CPU)",
    )


def make_backend(args: argparse.Namespace, model: str) -> Backend:
    from backends.local import LocalBackend

    return LocalBackend(
        model,
        max_batch_size=args.max_batch_size,
        context_length=args.context_length,
        threads=args.threads,
        speculative_steps=args.speculative_steps,
        draft_head=args.draft_head,
        delayed_sampling=args.delayed_sampling,
    )
