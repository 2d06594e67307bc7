"""Turn one response into chunks, timestamped as its bytes arrive."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic, time

from msgspec import DecodeError

from backends.http.events import (
    Arrival,
    EventReader,
    ParsedReply,
    PlainToken,
    decode_plain,
    error_text,
    read_openai,
    shorten,
)
from backends.http.framing import ServerSentEvents, Whole, framing_for
from backends.http.transcripts import TranscriptEvents, read_transcript
from backends.server_chunk import ServerChunk
from loadgen_harness.backend import Chunk, ProvisionalEnd, RequestError
from loadgen_harness.secrets import redact

_GOOD_ENDS = {
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "stop"),
}
_MIB = 2**20
_LARGEST_PLAIN_EVENT = 4096
_MOST_MIB_WITHOUT_TOKEN = 16


class Unsent(Exception):
    """The request never reached the server, so sending it again is no retry."""


class Exchange:
    """The first token and the end go out at once. What comes between waits up to `hold_s`, with
    each event's time, since waking a task for each token would be most of the client's work."""

    def __init__(
        self,
        read: EventReader,
        hold_s: float,
        secrets: Sequence[str] = (),
        path: str = "",
        read_at: Callable[[], float] = monotonic,
    ) -> None:
        """`path` is for HTTP errors to name. `read_at` tells when the latest bytes arrived."""
        self._read_at = read_at
        self._read, self._hold_s, self._secrets, self._path = read, hold_s, secrets, path
        self._reply = ParsedReply()
        self._framing = Whole()
        self._status = 0
        self._headers: dict[str, str] = {}
        self._release_at = 0.0
        self._finished_at: float | None = None
        self._provisional_end: ProvisionalEnd | None = None
        self._ids_posted = 0
        self._arrivals: list[Arrival] = []
        """The events since the last chunk that brought ids or text."""
        self._plain: list[PlainToken] = []
        """The latest events, if `take_token` took them. `_reply` does not have them yet."""
        self._is_plain = read is read_openai
        self._plain_until = 0.0
        self._bytes_held = 0
        """The size of the body since the last chunk."""
        self._outbox: deque[Chunk | Exception] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._over = False
        self.sent_at: float | None = None

    async def next(self) -> Chunk:
        if not self._outbox:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        item = self._outbox.popleft()
        if isinstance(item, Exception):
            raise item
        return item

    def head(self, status: int, headers: dict[str, str]) -> None:
        self._status, self._headers = status, headers
        if status == 200:
            self._framing = framing_for(headers.get("content-type", ""))
            if self._read is read_transcript and isinstance(self._framing, ServerSentEvents):
                self._framing = TranscriptEvents()

    def take_token(self, data: bytes, at: float) -> bool:
        """Take an HTTP chunk that is one plain event, as nearly all are, or return False.

        This is the client's cost for each token, so it leaves what it can to `_add_plain`.
        """
        size, _, rest = data.partition(b"\r\ndata: ")
        if not (
            at < self._plain_until
            and rest.endswith(b"\n\n\r\n")
            and (length := len(rest)) < _LARGEST_PLAIN_EVENT
            and size.lower() == b"%x" % (length + 4)  # With `data: `, and without the last CRLF.
        ):
            return False
        try:
            event = decode_plain(rest)
        except (DecodeError, ValueError, RecursionError):
            self._is_plain = False
            return False
        (choice,) = event.choices
        ids, text, thought = choice.token_ids, choice.text, None
        if not text and (delta := choice.delta):
            text, thought = delta.content, delta.reasoning_content or delta.reasoning
        if not (text or ids or thought):
            return False
        self._plain.append((at, ids or (), text or "", thought or "", event.usage))
        return True

    def body(self, data: bytes) -> None:
        if self._over:
            return
        self._bytes_held += len(data)
        try:
            self._take(self._framing.feed(data))
            if self._bytes_held > _MIB:
                self._limit_memory()
        except RequestError as error:
            self._fail(str(error))
        is_special = self._over or self._reply.finish_reason or self._reply.in_thought
        is_ready = self._is_plain and self._framing.between_events and not is_special
        self._plain_until = self._release_at if is_ready else 0.0

    def end(self) -> None:
        try:
            if self._status != 200:
                return self._refused(b"".join(self._framing.finish()))
            self._take(self._framing.finish())
            self._conclude(self._read_at())
        except RequestError as error:
            self._fail(str(error))

    def broken(self, cause: str, *, unsent: bool) -> None:
        if unsent:
            self._post(Unsent(), last=True)
        elif self._status in (0, 200):
            self._fail(cause)
        else:
            self.end()

    def _limit_memory(self) -> None:
        """Pass tokens on early, so that their length is checked; fail a body that has none."""
        if self._status != 200:
            self.end()
        elif self._reply.pieces():
            self._post(self._chunk(self._read_at()))
        elif self._bytes_held > _MOST_MIB_WITHOUT_TOKEN * _MIB:
            raise RequestError(
                f"the reply does not end: the server sent {_MOST_MIB_WITHOUT_TOKEN} MiB with no "
                "token in a complete event"
            )

    def _take(self, events: Sequence[bytes]) -> None:
        self._add_plain()
        now, reply, has_new_end = self._read_at(), self._reply, False
        for event in events:
            if event == b"[DONE]":
                return self._conclude(now)
            held = self._finished_at and reply.pieces()
            ids, texts, thoughts = len(reply.ids), len(reply.text), len(reply.reasoning)
            try:
                self._read(event, reply)
            except (DecodeError, ValueError, RecursionError) as error:
                shown = redact(error_text(repr(event)[2:-1]), self._secrets)[:80]
                raise RequestError(f"the server sent garbage: {shown} ({error})") from None
            length = len("".join(reply.text[texts:] + reply.reasoning[thoughts:]))
            if length or len(reply.ids) > ids:
                self._arrivals.append((now, len(reply.ids) - ids, length, reply.running_count))
            if reply.finish_reason:
                # A reply ends with its finish reason, or with its last token if that comes later.
                if held is None or reply.pieces() > held:
                    self._finished_at = now
                if not self._provisional_end and (end := self._end_so_far()):
                    self._provisional_end, has_new_end = end, True
            if now >= self._release_at and (reply.ids or reply.text or reply.reasoning):
                self._release_at = now + self._hold_s
                self._post(self._chunk(now))
        if has_new_end:  # The rest of the stream may be slow to come.
            self._post(self._chunk(now))

    def _end_so_far(self) -> ProvisionalEnd | None:
        reply = self._reply
        told = reply.usage and reply.usage.output_tokens
        count = told or self._ids_posted + len(reply.ids)
        if count and (reason := _GOOD_ENDS.get(reply.finish_reason or "")):
            return ProvisionalEnd(finish_reason=reason, output_tokens=count, is_usage=bool(told))
        return None

    def _conclude(self, now: float) -> None:
        reason = self._reply.finish_reason
        if not reason:
            raise RequestError(
                "the stream was cut short: it ended without a finish reason"
                if self._release_at
                else "the answer is empty: the stream ended with no tokens and no finish reason"
            )
        if reason not in _GOOD_ENDS:
            raise RequestError(f"the server ended the reply with `{error_text(reason)}`")
        self._reply.usage = self._reply.final_usage()
        self._post(self._chunk(now, _GOOD_ENDS[reason]), last=True)

    def _refused(self, body: bytes) -> None:
        status, cause = self._status, error_text(body.decode(errors="replace"))
        if location := self._headers.get("location"):
            cause = f"it redirects to {error_text(location.partition('?')[0])}; give that as --url"
        refusal = body.decode(errors="replace") if status in (400, 422) else None
        is_transient = status in (408, 409, 429) or status >= 500
        wait_s = retry_after_s(self._headers) if is_transient else None
        self._fail(f"HTTP {status}: {cause or 'no message'}", wait_s, self._path, refusal)

    def _fail(
        self, cause: str, wait_s: float | None = 0.0, path: str = "", refusal: str | None = None
    ) -> None:
        error = RequestError(shorten(redact(cause, self._secrets)) + (path and f" (POST {path})"))
        error.retry_after_s, error.refusal = wait_s, refusal
        self._post(self._chunk(monotonic()))
        self._post(error, last=True)

    def _chunk(self, now: float, finish_reason: str | None = None) -> Chunk:
        self._add_plain()
        reply, at = self._reply, self._finished_at or now
        times, counts, lengths, running_counts = [*zip(*self._arrivals, strict=True)] or [()] * 4
        self._arrivals.clear()
        chunk = ServerChunk(
            arrivals=list(zip(times, counts, strict=True)),
            lengths=lengths,
            running_counts=running_counts,
            token_ids=reply.ids,
            text="".join(reply.text),
            reasoning="".join(reply.reasoning),
            finish_reason=finish_reason,
            usage=reply.usage if finish_reason else None,
            drafts=reply.drafts() if finish_reason else None,
            sent_at=self.sent_at,
            received_at=at,
            provisional_end=self._provisional_end,
            delay_s=now - at,
            has_tool_calls=reply.calls is not None,
            tool_calls=reply.calls.joined() if reply.calls and finish_reason else (),
            tool_call_spans=reply.calls.spans if reply.calls and finish_reason else (),
        )
        reply.text_taken += len(chunk.text)
        self._ids_posted += len(reply.ids)
        self._bytes_held = 0
        reply.pieces_taken += reply.pieces()
        reply.ids, reply.text, reply.reasoning = [], [], []
        return chunk

    def _add_plain(self) -> None:
        if self._plain:
            self._arrivals += self._reply.add_plain(self._plain)
            self._plain.clear()

    def _post(self, item: Chunk | Exception, *, last: bool = False) -> None:
        if not self._over:
            self._over = last
            self._outbox.append(item)
            if self._waiter and not self._waiter.done():
                self._waiter.set_result(None)


def retry_after_s(headers: dict[str, str]) -> float:
    """Return the wait that the server asks for, or 0."""
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit_s)
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time())
    return 0.0
