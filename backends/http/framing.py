"""Split a response body into events, wherever the network has split it."""

import json
from collections.abc import Sequence

_MOST_DATA_LINES = 10_000
_RETURN, _NEWLINE = b"\r\n"


class Whole:
    """A body that is one event: from a server that does not stream, or an error."""

    between_events = False
    """Whether it reads server-sent events, and has no part of one."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> Sequence[bytes]:
        self._pending += data
        return ()

    def finish(self) -> Sequence[bytes]:
        return [bytes(self._pending)] if self._pending.strip() else []


class Lines(Whole):
    """One event to a line."""

    def __init__(self) -> None:
        super().__init__()
        self._after_return = False

    def feed(self, data: bytes) -> Sequence[bytes]:
        return [line for line in self._lines(data) if line.strip()]

    def _lines(self, data: bytes) -> list[bytes]:
        if self._after_return:
            data = data.removeprefix(b"\n")
        self._after_return = data.endswith(b"\r")
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        lines = []
        if cut:
            lines = (bytes(self._pending) + data[:cut]).splitlines()
            self._pending.clear()
        self._pending += data[cut:]
        return lines


class ServerSentEvents(Lines):
    def __init__(self) -> None:
        super().__init__()
        self._data: list[bytes] = []
        self._is_error = False
        self.between_events = True

    def feed(self, data: bytes) -> Sequence[bytes]:
        # Nearly always the data is exactly one event.
        if (
            self.between_events
            and data[:7] == b"data: {"
            and data[-3:] == b"}\n\n"
            and _NEWLINE not in (event := data[6:-2])
            and _RETURN not in event
        ):
            return (event,)
        events = [each for line in self._lines(data) if (each := self._take(line))]
        self.between_events = not (self._pending or self._data or self._is_error)
        self._after_return &= not self.between_events
        return events

    def finish(self) -> Sequence[bytes]:
        return self.feed(b"\n\n\n")

    def _take(self, line: bytes) -> bytes | None:
        if not line:
            return self._end_event()
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if name == b"data":
            self._data.append(value)
            if len(self._data) > 1 and self._is_hopeless():
                return self._end_event()  # The parser will report it.
        elif name == b"event":
            self._is_error = value.strip() == b"error"
        elif name == b"error":
            return _as_error(value.strip())
        elif name not in (b"", b"id", b"retry"):
            return line  # Not an event. The parser will report it.
        return None

    def _end_event(self) -> bytes:
        event, self._data = b"\n".join(self._data).strip(), []
        is_error, self._is_error = self._is_error, False
        return _as_error(event) if is_error else event

    def _is_hopeless(self) -> bool:
        """Check for data lines that no further line can make into one JSON object."""
        first, previous, last = (self._data[n].strip() for n in (0, -2, -1))
        is_garbage = first[:1] not in b"{" or previous[-1:] + last[:1] == b"}{"
        return len(self._data) > _MOST_DATA_LINES or (is_garbage and not self._is_error)


def _as_error(event: bytes) -> bytes:
    if event.startswith(b"{"):
        return event if b'"error"' in event else b'{"error": %b}' % event
    return json.dumps({"error": event.decode(errors="replace") or "no message"}).encode()


def framing_for(content_type: str) -> Whole:
    """Choose a framing. SSE is the default: some servers label it as plain text, or not at all."""
    kind = content_type.lower()
    if "ndjson" in kind:
        return Lines()
    return Whole() if "json" in kind else ServerSentEvents()
