"""The interface between the engine's logic and the runners, which compute forward passes."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from mtp_engine.types import Floats

Array = TypeVar("Array")
MOST_RESIDENT_BYTES = 1 << 30


class Span(NamedTuple):
    """Consecutive tokens of one sequence. Each is a row of the step."""

    tokens: Sequence[int]
    start: int
    """The cache slot of the first. The cache holds all slots before it."""
    pages: Sequence[int]
    outputs: int
    """How many of the last rows need logits. All but the first of those may be drafts."""
    masks: Sequence[int] = ()
    """For each token of a tree: bit k hides from it the slot k + 1 before its own.

    A token's position is its slot less the number of hidden slots."""


class ForwardOutput(NamedTuple, Generic[Array]):
    """The result of one pass. The arrays are valid until the next."""

    logits: Array
    """One row per output."""
    hidden: Array
    """One row per token, after the final norm."""
    features: Array
    """One row per token: what the draft head reads."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    """The most that a runner will be asked to hold."""

    context_length: int
    pages: int
    page_size: int
    rows: int
    outputs: int
    seq_slots: int = 1
    drafts: int = 0
    """The most rows at the end of a span that the next pass may take back."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """A runner's properties, and the defaults that suit it."""

    runner: str
    device: str
    gpu: str | None = None
    dtype: str
    page_size: int
    prefill_chunk: int
    delayed_sampling: bool
    cache_share: float
    """The KV cache's and recurrent state's share of the memory that the weights leave free."""
    faster: str | None = None
    """Advice on a faster arithmetic, while the exact one is in use."""


@dataclass(frozen=True, slots=True)
class PassCosts:
    """Costs in units of the target's pass of one row."""

    rows: Sequence[int]
    passes: Sequence[float]
    """The cost of a pass of each of `rows`, which ascend from 1."""
    head: float
    """The cost of one pass of the draft head."""

    def of(self, rows: int) -> float:
        """Interpolate the cost of a pass. Beyond those measured, take it to be proportional."""
        index = bisect_left(self.rows, rows)
        if index in (0, len(self.rows)):
            return rows * (self.passes[-1] / self.rows[-1] if index else 1.0)
        (low, high), (cheap, dear) = (x[index - 1 : index + 1] for x in (self.rows, self.passes))
        return cheap + (dear - cheap) * (rows - low) / (high - low)

    def __str__(self) -> str:
        passes = ", ".join(f"{n}: {c:.2f}" for n, c in zip(self.rows, self.passes, strict=True))
        return f"a pass by rows {passes}; the head {self.head:.2f}"


class DraftHead(Protocol):
    """A draft head. Its row i pairs the target's features at i with token i + 1.

    It has a KV cache of its own, addressed by the target's page tables.
    """

    def ingest(self, spans: Sequence[Span], features: Floats) -> None:
        """Fill the cache without drafting."""

    def draft(self, spans: Sequence[Span], features: Floats) -> tuple[list[int], Floats]:
        """Fill the cache. For each output, return the likeliest token and a state to chain from."""

    def chain(self, spans: Sequence[Span], states: Floats) -> tuple[list[int], Floats]:
        """Draft as `draft` does, from the head's own states."""

    def guesses(self, output: int, temperature: float, least: float) -> dict[int, float]:
        """Return the tokens for an output of the last call whose probability reaches `least`."""


class Runner(Protocol):
    costs: PassCosts | None
    """Measured only if it drafts trees."""

    @property
    def capacity(self) -> Capacity: ...

    @property
    def cheap_rows(self) -> int:
        """The row count up to which a pass costs much less than linearly in its rows."""

    def make_resident(self, pages: int) -> None:
        """Touch the first cache pages now, not at first use. They must hold no sequence."""

    def close(self) -> None: ...


class HostRunner(Runner, Protocol):
    """A runner whose results the host can read at no cost."""

    @property
    def head(self) -> DraftHead | None: ...

    def forward(self, spans: Sequence[Span]) -> ForwardOutput[Floats]: ...

    def keep(self, rows: Sequence[int]) -> None:
        """Move the cache entries of these rows of the last pass to their positions, in order."""
