"""Threads that the process need not wait for. Imports nothing heavy."""

import threading
from collections.abc import Callable

_NAME = "harness-worker"


def start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=_NAME, daemon=True)
    thread.start()
    return thread


def has_abandoned_thread() -> bool:
    return any(thread.name == _NAME for thread in threading.enumerate())
