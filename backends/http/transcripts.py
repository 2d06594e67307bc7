"""Parse the replies of /v1/audio/transcriptions, which each server streams in its own way."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.json import Decoder

from backends.http.events import ParsedReply, read_openai
from backends.http.framing import ServerSentEvents
from loadgen_harness.backend import Usage

_Count = Annotated[int, Meta(ge=0, lt=2**31)]


class _TranscriptUsage(Struct, gc=False):
    input_tokens: _Count | None = None
    output_tokens: _Count | None = None


class _TranscriptEvent(Struct, gc=False):
    delta: str | None = None
    text: str | None = None
    usage: _TranscriptUsage | None = None
    error: Any = None


_decode = Decoder(_TranscriptEvent).decode


def read_transcript(data: bytes, reply: ParsedReply) -> None:
    """Parse OpenAI's `delta` and final `text`, a reply that is not streamed, or vLLM's chunks."""
    event = _decode(data)
    if event.error or (event.delta is None and event.text is None):
        read_openai(data, reply)
    elif event.delta is not None:
        reply.text += filter(None, [event.delta])
    else:
        if event.text and not reply.pieces_taken + reply.pieces():
            reply.text.append(event.text)
        reply.finish_reason = "stop"
        if (usage := event.usage) and usage.output_tokens:
            reply.usage = Usage(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)


class TranscriptEvents(ServerSentEvents):
    """Also reads `transformers serve`, whose events are bare text, with no final one."""

    def __init__(self) -> None:
        super().__init__()
        self._has_bare_text = False

    def finish(self) -> Sequence[bytes]:
        return [*super().finish(), *([b'{"text": ""}'] if self._has_bare_text else [])]

    def _take(self, line: bytes) -> bytes | None:
        text = line.removeprefix(b"data: ")
        if text in (line, b"[DONE]") or text.startswith(b"{") or self._data or self._is_error:
            return super()._take(line)
        self._has_bare_text = True
        return json.dumps({"delta": text.decode(errors="replace")}).encode()
