"""Collect replies from a backend, time their chunks, and detect stalls and malformed replies."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NoReturn

from backends import Backend, BackendError, Request, RequestError, Usage
from backends.refusals import Adaptive, RefusedField
from harness.load.reply import ReplyTokenizer, StreamState, most_tokens
from harness.tasks import guarded

Guard = Callable[[], Coroutine[Any, Any, NoReturn]]

_LONGEST_TOKEN = 256
"""The most characters in a token. It ends a reply whose text is endless, and whose ids are not."""
_MOST_STALLS = 3
"""The stalls in a row that end a run. One with no token before it counts twice."""


class Client:
    def __init__(
        self,
        backend: Backend,
        reply_tokenizer: ReplyTokenizer,
        stall_timeout_s: float,
        guards: Sequence[Guard],
    ) -> None:
        """Each of the `guards` raises `BackendError` when it sees that the backend has died."""
        self._backend, self._guards = backend, guards
        self.reply_tokenizer = reply_tokenizer
        self._stall_timeout_s = stall_timeout_s
        self._stall = (
            f"the backend stalled: no token for {stall_timeout_s:g} s. "
            "If it is only slow, raise --stall-timeout"
        )
        self._in_flight: set[asyncio.Timeout] = set()
        self._last_progress = 0.0
        self._stalls = 0
        self._token_since_stall = False
        self._provisional_holds: dict[bool, bool] = {}
        """Whether all provisional counts so far proved right, by `may_lack_stop_token`."""
        self.tokens_received = 0
        self.refused_fields: list[RefusedField] = []

    async def collect(
        self,
        request: Request,
        reply: StreamState,
        on_first_token: Callable[[list[int]], None] = lambda ids: None,
        check: Callable[[int], None] = lambda output_tokens: None,
        on_last_token: Callable[[StreamState], None] | None = None,
    ) -> None:
        """Fill `reply`. A failure of this request is kept in it; any other is a `BackendError`.

        `on_last_token` gets `reply.reported`, if the count can be had before the stream ends.
        """
        if not self._in_flight:
            self._last_progress = time.monotonic()
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._in_flight.add(deadline)
                await self._stream(request, reply, on_first_token, on_last_token)
            _check_length(request, reply)
            check(count := reply.output_tokens)
            if reply.first_token_at is None:
                counted = f", though the server counts {count} tokens in it" if count else ""
                raise RequestError(f"the answer is empty{counted}")
            self._stalls = 0
        except RequestError as error:
            reply.fail(error)
            self._last_progress = time.monotonic()
        except BackendError:
            raise
        except Exception as error:
            if not deadline.expired():
                raise BackendError(f"the backend raised {type(error).__name__}: {error}") from error
            reply.fail(RequestError(self._stall))
            reply.retry_after_s = 0.0
        finally:
            self._in_flight.discard(deadline)

    async def _stream(
        self,
        request: Request,
        reply: StreamState,
        on_first_token: Callable[[list[int]], None],
        on_last_token: Callable[[StreamState], None] | None,
    ) -> None:
        first_ids = None
        async with aclosing(self._backend.generate(request)) as chunks:
            async for chunk in chunks:
                now = time.monotonic()
                reply.add(chunk, now)
                if chunk.token_ids or chunk.text or chunk.reasoning:
                    self._last_progress, self._token_since_stall = now, True
                    self.tokens_received += len(chunk.token_ids)
                    if first_ids is None:
                        on_first_token(first_ids := self.reply_tokenizer.first_ids(reply))
                _check_length(request, reply)
                if request.stop_sequence:
                    self.reply_tokenizer.stop_at_sequence(reply, request, len(chunk.token_ids))
                if reply.finish_reason:
                    break
                if on_last_token and first_ids is not None and self._can_end_early(reply):
                    done_at = chunk.received_at or now
                    early = await self._as_ended(request, reply, first_ids, done_at)
                    on_last_token(early)
                    reply.reported = early
            else:
                raise RequestError("the stream ended without a finish reason")
        counted = reply.output_tokens
        end = reply.provisional_end
        kind = bool(end) and self.reply_tokenizer.may_lack_stop_token(reply)
        await self.reply_tokenizer.finalize(reply, request, first_ids or [])
        self.tokens_received += reply.output_tokens - counted
        if end and chunk.finish_reason:
            is_right = end.output_tokens == reply.output_tokens
            self._provisional_holds[kind] = is_right and self._provisional_holds.get(kind, True)

    def _can_end_early(self, reply: StreamState) -> bool:
        """Trust a provisional count only if earlier ones, from the warm-up on, were all right."""
        if reply.provisional_end is None or reply.reported:
            return False
        return self._provisional_holds.get(self.reply_tokenizer.may_lack_stop_token(reply), False)

    async def _as_ended(
        self, request: Request, reply: StreamState, first_ids: list[int], done_at: float
    ) -> StreamState:
        """Return a copy of the reply that has its provisional end as the final one."""
        assert reply.provisional_end is not None
        ended = replace(
            reply,
            token_ids=list(reply.token_ids),
            done_at=done_at,
            finish_reason=reply.provisional_end.finish_reason,
            usage=Usage(output_tokens=reply.provisional_end.output_tokens),
        )
        await self.reply_tokenizer.finalize(ended, request, first_ids)
        _check_length(request, ended)
        return ended

    async def adapt(self, request: Request, reply: StreamState) -> RefusedField | None:
        """Have the backend give up the request field that made `reply` fail, if one did."""
        if not isinstance(self._backend, Adaptive) or not isinstance(reply.cause, RequestError):
            return None
        if field := await self._backend.adapt(request, reply.cause):
            self.refused_fields.append(field)
        return field

    async def watch(self) -> NoReturn:
        """Raise `BackendError` when the backend dies, or stalls again and again."""
        await guarded(self._watch_for_stalls(), *(guard() for guard in self._guards))

    async def _watch_for_stalls(self) -> NoReturn:
        # The backend as a whole is timed: one request may wait in its queue for any length of time.
        while True:
            quiet_s = time.monotonic() - self._last_progress if self._in_flight else 0.0
            if quiet_s < self._stall_timeout_s:
                await asyncio.sleep(self._stall_timeout_s - quiet_s)
                continue
            self._stalls += 1 if self._token_since_stall else 2
            self._last_progress, self._token_since_stall = time.monotonic(), False
            if self._stalls >= _MOST_STALLS:
                raise BackendError(self._stall)
            for deadline in self._in_flight:
                if not deadline.expired():
                    deadline.reschedule(0)


def _check_length(request: Request, reply: StreamState) -> None:
    at_least = (len(reply.text) + len(reply.reasoning)) // _LONGEST_TOKEN
    length = max(reply.output_tokens, at_least)
    if length > request.max_new_tokens and length > (most := most_tokens(request)):
        raise RequestError(f"the reply ran past {most} new tokens")
