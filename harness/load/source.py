"""What the SUT needs of whatever decides when each request is due, and what may stop a run."""

import itertools
import math
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Protocol

from backends import Request
from harness.results.metrics import Metrics
from loadgen_harness.findings import Finding
from loadgen_harness.result import RequestRecord

InFlight = tuple[float, float | None]
"""When a request in flight was due, and when its first token came."""


@dataclass(frozen=True, slots=True)
class Query:
    id: int
    sample: int
    scheduled_s: float
    """When it is due. Its TTFT and latency count from then."""
    _: KW_ONLY
    request: Request | None = field(default=None, compare=False)
    """What to send, from a source that makes its own. Otherwise it is the sample's request."""
    conversation: int | None = None
    turn: int | None = None
    ideal_cached_tokens: int | None = None
    counts_from_send: bool = False
    """Whether its latency starts when it is sent, as in a closed loop, and not at `scheduled_s`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadVerdict:
    """A load source's judgement of a run that it saw to the end."""

    metrics: Metrics
    """Those that it was given, with its own figures where it measures them too."""
    reasons: Sequence[Finding] = ()
    warnings: Sequence[Finding] = ()
    reached_qps: float | None = None
    """The rate of a run that ended before its minimum duration, for sizing another."""


class RunClock:
    """Converts monotonic times to seconds since the start of the run.

    No query is issued before it is due, so each issue time less its offset bounds the start from
    above, and the lowest bound is the best. Without offsets, a query is due when it is issued.
    """

    def __init__(self, offsets_ns: Iterator[int] | None = None) -> None:
        self._offsets_ns = itertools.repeat(None) if offsets_ns is None else offsets_ns
        self._start = math.inf

    def schedule_next(self, issued_at: float) -> float:
        """Take the monotonic time of the next query's issue; return when it was due."""
        offset_ns = next(self._offsets_ns)
        self._start = min(self._start, issued_at - (offset_ns or 0) / 1e9)
        return self.since_start(issued_at) if offset_ns is None else offset_ns / 1e9

    @property
    def start(self) -> float:
        return self._start

    def since_start(self, monotonic: float) -> float:
        return monotonic - self._start


class LoadSource(Protocol):
    """A load shape. A class that inherits from it needs only `clock` and `queries`."""

    clock: RunClock

    def queries(self) -> AsyncIterator[Query]:
        """Yield each query when it is due. The run ends once all of them have been answered."""

    def first_token(self, query: Query, token_ids: Sequence[int]) -> None:
        """Take note of a reply's first token. A request that fails without one gets no ids."""
        return None

    def check_reply(self, output_tokens: int) -> None:
        """Raise `RequestError` if a reply of this length counts as failed."""
        return None

    def complete(
        self, query: Query, record: RequestRecord, token_ids: Sequence[int], text: str = ""
    ) -> None:
        """Take note that a request has completed or failed."""
        return None

    def verdict(self, metrics: Metrics) -> LoadVerdict:
        """Judge the finished run."""
        return LoadVerdict(metrics=metrics)


class SampleList(LoadSource):
    """Offers these samples in order, as fast as they are taken. There may be no end to them."""

    def __init__(self, samples: Iterable[int]) -> None:
        self._samples, self.clock = samples, RunClock()

    async def queries(self) -> AsyncIterator[Query]:
        for number, sample in enumerate(self._samples):
            yield Query(number, sample, self.clock.schedule_next(time.monotonic()))


class EarlyStop(Exception):
    """A `StopCondition` ended the run, and all the requests that it had issued have ended."""


class StopCondition(Protocol):
    def check(
        self,
        now_s: float,
        issued: int,
        ended: Sequence[RequestRecord],
        in_flight: Iterable[InFlight],
    ) -> str | None:
        """Return why no more requests should be issued, or None to continue."""
