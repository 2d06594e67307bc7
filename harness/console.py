"""Messages on the way go to standard error; standard output is for results."""

import sys


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")
