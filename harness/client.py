"""Collects replies from a backend, stamps their times, and holds it to its contract."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NoReturn

from backends import Backend, BackendError, DraftCounts, Request, RequestError
from harness.tasks import guarded

MIN_REPLY_TOKENS = 2


@dataclass(slots=True)
class Reply:
    """A reply as far as it has come. Times are monotonic."""

    sent_at: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None
    done_at: float | None = None
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    drafts: DraftCounts | None = None
    error: str | None = None

    def fail(self, error: Exception) -> None:
        self.done_at = time.monotonic()
        self.error = str(error) or type(error).__name__


class Client:
    def __init__(self, backend: Backend, stall_timeout_s: float) -> None:
        self._backend = backend
        self._stall_timeout_s = stall_timeout_s
        self._in_flight = 0
        self._last_progress = 0.0
        self.tokens_received = 0

    async def collect(
        self, request: Request, reply: Reply, on_first_token: Callable[[], None] = lambda: None
    ) -> None:
        """Fill `reply`. A failure of this request is kept in it; any other is a `BackendError`."""
        if not self._in_flight:
            self._last_progress = reply.sent_at
        self._in_flight += 1
        try:
            await self._stream(request, reply, on_first_token)
            _check_finished(reply)
        except RequestError as error:
            reply.fail(error)
            self._last_progress = time.monotonic()
        except BackendError:
            raise
        except Exception as error:
            raise BackendError(f"the backend raised {type(error).__name__}: {error}") from error
        finally:
            self._in_flight -= 1

    async def _stream(
        self, request: Request, reply: Reply, on_first_token: Callable[[], None]
    ) -> None:
        async with aclosing(self._backend.generate(request)) as chunks:
            async for chunk in chunks:
                now = time.monotonic()
                if chunk.token_ids:
                    self._last_progress = now
                    self.tokens_received += len(chunk.token_ids)
                    reply.token_ids += chunk.token_ids
                    if reply.first_token_at is None:
                        reply.first_token_at = now
                        on_first_token()
                if len(reply.token_ids) > request.max_new_tokens:
                    raise RequestError(f"the reply ran past {request.max_new_tokens} new tokens")
                if chunk.finish_reason:
                    reply.done_at, reply.finish_reason = now, chunk.finish_reason
                    reply.drafts = chunk.drafts
                    return

    async def watch(self) -> NoReturn:
        """Raise `BackendError` when the backend dies or stalls."""
        await guarded(self._backend.watch(), self._watch_for_stall())

    async def _watch_for_stall(self) -> NoReturn:
        # The backend as a whole is timed: one request may wait in its queue for any length of time.
        while True:
            quiet_s = time.monotonic() - self._last_progress if self._in_flight else 0.0
            if quiet_s >= self._stall_timeout_s:
                raise BackendError(
                    f"the backend stalled: no token for {self._stall_timeout_s:g} s. "
                    "If it is only slow, raise --stall-timeout"
                )
            await asyncio.sleep(self._stall_timeout_s - quiet_s)


def _check_finished(reply: Reply) -> None:
    count = len(reply.token_ids)
    if not reply.finish_reason:
        raise RequestError("the stream ended without a finish reason")
    if count < MIN_REPLY_TOKENS:
        raise RequestError(
            f"the reply has {'one token' if count else 'no tokens'}, and LoadGen needs "
            f"{MIN_REPLY_TOKENS} to time it, so it counts as failed"
        )
