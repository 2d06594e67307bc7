"""Statistics that a backend reports for a whole run."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from loadgen_harness.telemetry import ServerMetric

ServerSample = Mapping[ServerMetric, float]


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerSpeculation:
    """Speculative decoding statistics from the server's metrics."""

    tokens_per_step: float
    decode_steps: int | None = None
    """None where the server has only a gauge of its latest steps."""
    decode_tokens: int | None = None
    """The tokens after each reply's first, of all the server's clients."""
    accepted: Sequence[int] = ()
    """Accepted tokens, by draft position."""
    drafted: Sequence[int] = ()
    """Drafted tokens, by position."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BackendStats:
    speculation: ServerSpeculation | None = None
    cached_tokens: int = 0
    """The prompt tokens that the servers' metrics count as prefix cache hits, of all clients."""
    queried_tokens: int | None = None
    """Those that they count as looked up. None if they have no count that covers the run."""
    workers: int = 0
    workers_cpu_s: float = 0.0
    workers_rss_mib: float = 0.0
    saturated_s: float = 0.0
    """The time during which a process that reads streams used a whole core."""
    longest_stall_s: float = 0.0
    """The longest time for which a worker's event loop stood still."""


@runtime_checkable
class Metered(Protocol):
    async def begin_run(self) -> None:
        """Flush caches and read the counters, just before timing starts."""

    async def end_run(self) -> BackendStats:
        """Return the statistics since `begin_run`."""


@runtime_checkable
class Sampled(Protocol):
    def samplers(self) -> Mapping[str, Callable[[], Awaitable[ServerSample]]]:
        """Return, by URL, a function that reads a server's metrics or raises `BackendError`."""
