"""Images and audio in a prompt, encoded before the run and read in pieces as they are sent.

They wait in one temporary file, so a data set of any size takes no memory but the page cache.
In a message, a `Media` is the `url` of an `image_url` part, or the `file` of a `transcription` one.
"""

import hashlib
import os
import tempfile
import threading
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import IO, Any

_PIECE = 2**16
_stored: dict[str, range] = {}
_storing = threading.Lock()


class Media:
    """The bytes to send: an image's `data:` URL, or an audio file as it is."""

    __slots__ = ("_content", "mime", "name", "seconds", "sha256")

    def __init__(
        self, content: bytes | range, name: str, mime: str, sha256: str = "", seconds: float = 0.0
    ) -> None:
        """`content` is the bytes, or their place in the temporary file."""
        self._content, self.name, self.mime = content, name, mime
        self.sha256, self.seconds = sha256, seconds

    def __len__(self) -> int:
        return len(self._content)

    def __str__(self) -> str:
        return f"[{self.mime} {self.name}, sha256 {self.sha256[:16]}]"

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a worker process the bytes, since it does not have the temporary file."""
        return Media, (b"".join(self.pieces()), self.name, self.mime, self.sha256, self.seconds)

    def pieces(self) -> Iterator[bytes]:
        for at in range(0, len(self), _PIECE):
            part = self._content[at : at + _PIECE]
            is_stored = isinstance(part, range)
            yield os.pread(_file().fileno(), len(part), part[0]) if is_stored else bytes(part)

    def bare_base64(self) -> "Media":
        """Return an image without the start of its `data:` URL."""
        return Media(self._content[len(data_url(b"", self.mime)) :], self.name, self.mime)


def data_url(content: bytes, mime: str) -> bytes:
    return b"data:%b;base64,%b" % (mime.encode(), b64encode(content))


def store(content: bytes, name: str, mime: str, seconds: float = 0.0) -> Media:
    """Move the bytes to the temporary file, which holds equal ones once. May raise `OSError`."""
    sha256 = hashlib.sha256(content).hexdigest()
    with _storing:
        if sha256 not in _stored:
            start = (file := _file()).seek(0, os.SEEK_END)
            file.write(content)
            file.flush()
            _stored[sha256] = range(start, start + len(content))
    return Media(_stored[sha256], name, mime, sha256, seconds)


@cache
def _file() -> IO[bytes]:
    return tempfile.TemporaryFile()


Messages = Sequence[Mapping[str, Any]]


def image_of(part: Mapping[str, Any]) -> Media | None:
    return part["image_url"]["url"] if part["type"] == "image_url" else None


def media_in(messages: Messages | None) -> list[Media]:
    contents = (message.get("content") for message in messages or ())
    parts = (part for content in contents if isinstance(content, list) for part in content)
    found = (image_of(part) or part.get("file") for part in parts)
    return [each for each in found if isinstance(each, Media)]


def transcription_of(messages: Messages | None) -> Mapping[str, Any] | None:
    """Return the part with the `file` and the `language`, if the prompt is audio to transcribe."""
    content = messages[-1].get("content") if messages else None
    is_audio = isinstance(content, list) and content and content[0]["type"] == "transcription"
    return content[0] if content and is_audio else None


def audio_seconds(messages: Messages | None) -> float | None:
    part = transcription_of(messages)
    return part["file"].seconds if part else None


def with_images(message: Mapping[str, Any], images: Sequence[Media]) -> dict[str, Any]:
    """Put images after a message's text, where MLPerf and other benchmark tools put them."""
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    added = [{"type": "image_url", "image_url": {"url": image}} for image in images]
    return {**message, "content": [*parts, *added]}


def content_text(content: str | Sequence[Mapping[str, Any]]) -> str:
    """Return a message's text, with a line that names each image or audio file."""
    if isinstance(content, str):
        return content
    return "\n".join(str(image_of(part) or part.get("file") or part["text"]) for part in content)
