"""A reply as it streams in, and its ids and token count when a server gives only some of them."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from backends import Chunk, DraftCounts, Request, RequestError, Usage
from dataset import Tokenizer
from harness.load.arrivals import Arrivals
from loadgen_harness.backend import ProvisionalEnd
from loadgen_harness.media import audio_seconds

_LONG_TEXT = 2000
"""Tokenizing more than this on the event loop would hold up other replies' timestamps."""
_END_OF_THOUGHT = "</think>"
_MOST_TOKENS_PER_AUDIO_S = 20


def most_tokens(request: Request) -> int:
    """Return the longest reply to accept. A transcript is limited per 30 s, or not at all."""
    seconds = audio_seconds(request.messages)
    return request.max_new_tokens + (
        int(_MOST_TOKENS_PER_AUDIO_S * (seconds + 30)) if seconds else 0
    )


@dataclass(slots=True, eq=False)
class StreamState:
    """A reply as far as it has come. Times are monotonic."""

    sent_at: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None
    done_at: float | None = None
    token_ids: list[int] = field(default_factory=list)
    output_tokens: int = 0
    text: str = ""
    reasoning: str = ""
    retokenized: bool = False
    finish_reason: str | None = None
    usage: Usage | None = None
    drafts: DraftCounts | None = None
    endpoint: str | None = None
    error: str | None = None
    cause: Exception | None = None
    retry_after_s: float | None = None
    has_tool_calls: bool = False
    tool_calls: Sequence[Mapping[str, object]] = ()
    tool_call_spans: Sequence[tuple[int, int]] = ()
    provisional_end: ProvisionalEnd | None = None
    reported: "StreamState | None" = None
    """The reply as the load source got it, if that was before the end of its stream."""
    delay_s: float = 0.0
    """How long the stream had gone on past the reply's last token."""
    arrivals: Arrivals = field(default_factory=Arrivals)

    def add(self, chunk: Chunk, now: float) -> None:
        self.token_ids += chunk.token_ids
        self.output_tokens = len(self.token_ids)
        self.text += chunk.text
        self.reasoning += chunk.reasoning
        self.endpoint = chunk.endpoint or self.endpoint
        self.sent_at = chunk.sent_at or self.sent_at
        self.arrivals.add(chunk, now)
        if self.first_token_at is None and self.arrivals.times:
            self.first_token_at = self.arrivals.times[0]
        self.provisional_end, self.delay_s = chunk.provisional_end, chunk.delay_s
        if chunk.finish_reason:
            self.has_tool_calls = chunk.has_tool_calls
            self.tool_calls, self.tool_call_spans = chunk.tool_calls, chunk.tool_call_spans
            self.done_at, self.finish_reason = chunk.received_at or now, chunk.finish_reason
            self.usage, self.drafts = chunk.usage, chunk.drafts

    def chunks(self) -> tuple[Sequence[float], Sequence[int]]:
        """Return the time and the token count of each chunk of a finalized reply.

        The first time is `first_token_at`, and the counts add up to `output_tokens`.
        """
        assert self.done_at is not None
        is_shown = self.reasoning or _END_OF_THOUGHT in self.text
        hidden = 0 if is_shown or not self.usage else self.usage.reasoning_tokens or 0
        stopped = self.finish_reason == "stop"
        return self.arrivals.chunks(
            self.output_tokens, self.done_at, stopped=stopped, hidden=hidden
        )

    def fail(self, error: Exception) -> None:
        self.done_at, self.cause = time.monotonic(), error
        self.error = str(error) or type(error).__name__
        self.retry_after_s = getattr(error, "retry_after_s", None)


class ReplyTokenizer:
    """Converts between a reply's text and ids, with the model's tokenizer if the run has it."""

    def __init__(self, tokenizer: "Tokenizer | None") -> None:
        self._tokenizer = tokenizer
        self._special: set[int] = set()
        self._end: list[int] = []
        self._end_of_thought: list[int] = []
        if tokenizer is not None:
            self._special = set(tokenizer.all_special_ids)
            self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
            marker = self._encode(_END_OF_THOUGHT)
            if len(marker) == 1 and tokenizer.decode(marker) == _END_OF_THOUGHT:
                self._end_of_thought = marker

    def first_ids(self, reply: StreamState) -> list[int]:
        return (reply.token_ids or self._encode(reply.reasoning or reply.text))[:1]

    def text_of(self, reply: StreamState) -> str:
        if self._tokenizer is None or reply.retokenized or reply.reasoning:
            return reply.text
        return self._decode(reply.token_ids)

    def decodes_alike(self, reply: StreamState) -> bool:
        """Whether our tokenizer reads the server's ids as the server does, if that can be told."""
        is_parsed = reply.reasoning or reply.has_tool_calls
        if self._tokenizer is None or reply.retokenized or is_parsed or not reply.text:
            return True
        ours, theirs = (set(text.split()) for text in (self._decode(reply.token_ids), reply.text))
        return len(theirs) < 3 or bool(ours & theirs)

    def may_lack_stop_token(self, reply: StreamState) -> bool:
        """Check if the server may count a stop token that the reply's provisional count lacks."""
        end = reply.provisional_end
        assert end is not None
        is_counted = end.is_usage or reply.token_ids[-1] in self._special
        return end.finish_reason == "stop" and not is_counted

    def stop_at_sequence(self, reply: StreamState, request: Request, new_tokens: int) -> None:
        """End the reply if its newest tokens complete the request's stop sequence."""
        ids, stop = reply.token_ids, list(request.stop_sequence)
        for end in range(max(len(ids) - new_tokens + 1, len(stop)), len(ids) + 1):
            if ids[end - len(stop) : end] == stop:
                reply.token_ids = (ids[:end] + self._end)[: request.max_new_tokens]
                reply.arrivals.cut(end, len(reply.token_ids))
                reply.finish_reason, reply.done_at = "stop", time.monotonic()
                reply.usage = reply.drafts = None
                return

    async def finalize(self, reply: StreamState, request: Request, first_ids: list[int]) -> None:
        """Set the reply's token count: the server's, else that of its ids, else of its text."""
        told = reply.usage.output_tokens if reply.usage else None
        ids, stopped = reply.token_ids, reply.finish_reason == "stop"
        if (early := reply.reported) and (early.output_tokens, early.text) == (told, reply.text):
            reply.token_ids, reply.retokenized = early.token_ids, early.retokenized
        elif ids and stopped and told == len(ids) + 1 and ids[-1] not in self._special:
            ids += self._end
        elif (not ids or told not in (None, len(ids))) and (reply.text or reply.reasoning):
            if self._tokenizer is not None:
                await self._retokenize(reply, first_ids)
                ids = reply.token_ids
                if stopped and (told is None or told > len(ids)):
                    ids += self._end
            elif told is None:
                raise RequestError(
                    "the server gave no token count, and chunks are not tokens. Give --tokenizer"
                )
        counted = min(len(ids), most_tokens(request)) if reply.retokenized else len(ids)
        reply.output_tokens = counted if told is None else told

    async def _retokenize(self, reply: StreamState, first_ids: list[int]) -> None:
        def work() -> list[int]:
            thought, thought_ends = self._encode_with_ends(reply.reasoning)
            answer, ends = self._encode_with_ends(reply.text)
            marker = self._end_of_thought if thought and answer else []
            if start := len(reply.reasoning):
                ends = thought_ends + [start + end for end in ends[: len(marker)] + ends]
            reply.arrivals.token_ends = ends
            return self._starting_with(first_ids, thought + marker + answer)

        is_long = len(reply.text) + len(reply.reasoning) > _LONG_TEXT
        reply.token_ids = await asyncio.to_thread(work) if is_long else work()
        reply.retokenized = True

    def _starting_with(self, first_ids: list[int], ids: list[int]) -> list[int]:
        """Keep the first token as it was reported, though the whole text may merge it with more."""
        if ids[:1] == first_ids or not first_ids:
            return ids
        head = self._decode(ids[:1])
        split = first_ids + self._encode(head.removeprefix(self._decode(first_ids)))
        return split + ids[1:] if self._decode(split) == head else ids

    def _encode(self, text: str) -> list[int]:
        if self._tokenizer is None or not text:
            return []
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _encode_with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """Return the ids, and where each ends in the text if the tokenizer can tell."""
        if not (text and self._tokenizer is not None and self._tokenizer.is_fast):
            return self._encode(text), []
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]

    def _decode(self, ids: list[int]) -> str:
        assert self._tokenizer is not None
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))
