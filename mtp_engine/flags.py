"""The engine's flags, which `run` and `serve` share. Importing them loads nothing heavy."""

import argparse
from collections.abc import Callable

ENGINE_OPTIONS = (
    "max_batch_size",
    "context_length",
    "threads",
    "speculative_steps",
    "draft_head",
    "delayed_sampling",
    "prompt_lookup",
    "runner",
    "device",
    "dtype",
    "quantization",
)
"""The fields of `EngineConfig` that have a flag. One that was not given is None."""
RUNNERS = ("cpu", "torch")
DEVICES = ("cpu", "cuda", "mps")
DTYPES = ("float32", "bfloat16", "float16")
QUANTIZATIONS = ("none", "int8")
_SHORT_DTYPES = dict(zip(("fp32", "bf16", "fp16"), DTYPES, strict=True))


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument
    add(
        "--runner",
        choices=RUNNERS,
        help="(default: torch if there is a GPU or the cpu runner lacks the architecture)",
    )
    add("--device", choices=DEVICES, help="(default: a GPU, if torch finds one)")
    add(
        "--dtype",
        type=lambda text: _SHORT_DTYPES.get(text, text),
        choices=DTYPES,
        help="of the arithmetic (default: float32 on a CPU, and the checkpoint's on a GPU)",
    )
    add(
        "--quantization",
        choices=QUANTIZATIONS,
        help="round the weights as they load; int8 is for the cpu runner (default: none)",
    )
    add("--max-batch-size", type=count(1), metavar="N", help="the most requests in one step")
    add(
        "--context-length",
        type=count(1),
        metavar="N",
        help="room for a prompt and its reply (default: what the model or the server says)",
    )
    add("--threads", type=count(1), metavar="N", help="(default: the cores that we may use)")
    add(
        "--speculative-steps",
        type=count(0, 64),
        metavar="K",
        help="tokens to draft in each step; 0 is off "
        "(default: 3 if the model has a draft head, and fewer in a large batch)",
    )
    add(
        "--draft-head",
        type=filled,
        metavar="DIR",
        help="an MTP layer or EAGLE-3 head (default: the model's own, or one shipped for it)",
    )
    add(
        "--delayed-sampling",
        action=argparse.BooleanOptionalAction,
        help="launch each step before reading the last one's tokens (default: off on a CPU)",
    )
    add(
        "--prompt-lookup",
        action=argparse.BooleanOptionalAction,
        help="draft by copying where the text repeats "
        "(default: only beside a head from train-head)",
    )


def count(least: int, most: int = 10**9) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.isdecimal() and least <= int(text) <= most:
            return int(text)
        wanted = f"a whole number from {least} to {most:,}"
        raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}")

    return parse


def filled(text: str) -> str:
    """An unset shell variable gives an empty argument, which must not pass for no flag."""
    if text.strip():
        return text
    raise argparse.ArgumentTypeError("is empty")
