"""A progress bar on a terminal; elsewhere, a plain line now and then."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from tqdm import tqdm

from harness.load.client import Client
from harness.results.request_log import RequestLog
from loadgen_harness.console import say

_BAR = "{desc} {percentage:3.0f}% |{bar}| {n}/{total} [{elapsed}<{remaining}{postfix}]"
_LINE = "{desc} {n}/{total} [{elapsed}{postfix}]"
_BAR_PERIOD_S = 0.5
_LINE_PERIOD_S = 15.0
_RATE_WINDOW_S = 5.0


async def show_progress(
    label: str, planned: Callable[[], int], log: RequestLog, client: Client
) -> NoReturn:
    """Poll until cancelled, so that progress costs nothing per token."""
    terminal = sys.stderr.isatty()
    period_s = _BAR_PERIOD_S if terminal else _LINE_PERIOD_S
    started = time.monotonic()
    marks = deque([(started, client.tokens_received)], maxlen=2 + int(_RATE_WINDOW_S / period_s))
    with tqdm(
        desc=label,
        total=planned(),
        bar_format=_BAR,
        dynamic_ncols=True,
        leave=False,
        disable=not terminal,
    ) as bar:
        while True:
            await asyncio.sleep(period_s)
            marks.append((time.monotonic(), client.tokens_received))
            (then, tokens_then), (now, tokens_now) = marks[0], marks[-1]
            status = f"{(tokens_now - tokens_then) / (now - then):,.0f} tokens/s"
            if log.failed:
                status += f", {log.failed} failed"
            done, total = len(log.records), max(planned(), log.issued)
            if terminal:
                bar.n, bar.total = done, total
                bar.set_postfix_str(status)
            else:
                line = tqdm.format_meter(
                    done, total, now - started, prefix=label, bar_format=_LINE, postfix=status
                )
                say(line)
