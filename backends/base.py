"""What the harness asks of a backend: turn a `Request` into a stream of `Chunk`s."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, Protocol


class BackendError(Exception):
    """The backend could not start, or has died. The message says why, and what to do."""


class RequestError(Exception):
    """One request failed; the backend can still serve others."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One templated prompt and how to continue it."""

    input_ids: Sequence[int]
    max_new_tokens: int
    min_new_tokens: int = 0
    """No end-of-sequence or stop token may be chosen before this many tokens exist."""
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftCounts:
    """How speculation went for one reply."""

    decode_steps: int
    """Passes of the model after the one that gave the first token."""
    drafted: Sequence[int]
    """By draft position: the steps that proposed a token there."""
    accepted: Sequence[int]
    """By draft position: the steps in which that token saved a pass."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Chunk:
    """Tokens that arrived together. The last chunk of a reply, and no other, has a reason."""

    token_ids: Sequence[int]
    finish_reason: str | None = None
    """`stop` (the stop token is the last of `token_ids`) or `length`."""
    drafts: DraftCounts | None = None
    """In the last chunk, from a backend that speculates."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BackendInfo:
    """What a started backend knows about itself."""

    name: str
    model: str
    context_length: int
    reserved_slots: int = 0
    """Context positions that the backend keeps for itself, beyond prompt and reply."""
    speculative_steps: int = 0
    """The most tokens that it drafts in a step."""
    settings: Mapping[str, object] = field(default_factory=dict)
    """Effective settings, as JSON values, for the run's record. No secrets."""
    deviations: Sequence[str] = ()
    """Each way in which the backend's set-up departs from MLPerf's rules, in words."""


class Backend(Protocol):
    """All calls come from one event loop, and none of them may block it."""

    async def start(self) -> BackendInfo:
        """Load, compile or connect, so that nothing is left to do once the clock runs."""

    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Stream the reply. The first token is never held back; closing the stream cancels it."""

    async def watch(self) -> NoReturn:
        """Wait until the backend dies, even while it is idle, then raise `BackendError`."""

    async def close(self) -> None:
        """Release everything, promptly. Safe to call at any time, and twice."""
