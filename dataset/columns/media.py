"""Read and check a row's images and audio: a path, a URL, or the file's bytes."""

import io
import re
import tempfile
from base64 import b64decode
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from dataset import limits, names
from dataset.columns.record import RecordColumns, is_empty
from dataset.types import Message, Row
from loadgen_harness.media import Media, data_url, store, with_images

Kind = Literal["image", "audio"]

_IMAGE_TYPES = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)|(?P<bmp>BM)"
    rb"|(?P<tiff>II\*\0|MM\0\*)|(?P<avif>....ftypavif)",
    re.DOTALL,
)
_DATA_URL = re.compile(r"data:([\w.+/-]*)[^,]{0,100};base64,", re.ASCII)
_FETCH_TIMEOUT_S = 30


def with_row_images(row: Row, columns: RecordColumns) -> Row:
    """Add the images in a row's own column to its first user message."""
    messages, column = row.prompt, next(iter(columns.filled(names.IMAGES)), None)
    if isinstance(messages, str) and row.chat_template:
        messages = [{"role": "user", "content": messages}]
    if column is None or not isinstance(messages, list):
        return row
    columns.use("images", column)
    given = columns.nested(column)
    given = given if isinstance(given, list) else [given]
    images = [_load(columns, column, each, "image") for each in given]
    first = next(at for at, message in enumerate(messages) if message["role"] == "user")
    changed = with_images(messages[first], images)
    return replace(row, prompt=[*messages[:first], changed, *messages[first + 1 :]])


def has_image_parts(content: Any) -> bool:
    return isinstance(content, list) and any(map(_is_image_part, content))


def read_parts(turn: RecordColumns, parts: list[Any]) -> list[dict[str, Any]]:
    """Read a message's content of text and images, keeping their order and their options."""
    read: list[dict[str, Any]] = []
    for part in parts:
        if _is_image_part(part):
            given = part["image_url"]
            fields = given if isinstance(given, dict) else {"url": given}
            image = _load(turn, "image_url", fields.get("url"), "image")
            read.append({**_filled(part), "image_url": {**_filled(fields), "url": image}})
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            read.append({**_filled(part), "type": "text"})
        else:
            turn.fail(f"a message's parts must be `text` or `image_url`, not {part!r:.60}")
    return read


def has_audio(columns: RecordColumns) -> bool:
    return bool(columns.filled(names.AUDIO) or _mlperf_audio(columns))


def read_audio(columns: RecordColumns, note: Callable[[int, str], None]) -> list[Message]:
    """Read a row's audio as a request to transcribe it."""
    column = next(iter(columns.filled(names.AUDIO)), "files")
    columns.use("audio", column)
    if column == "files":
        given, language = _mlperf_audio(columns), "en"
    else:
        given, language = columns.nested(column), columns.first_text(["language"]) or ""
    part = {"type": "transcription", "file": _load(columns, column, given, "audio")}
    if code := re.fullmatch(r"([a-z]{2})([-_]\w+)?", language.strip().lower()):
        columns.use("language", "language")
        part["language"] = code[1]
    elif language:
        note(columns.line, "has a `language` that is not sent; give a code such as `en`")
    return [{"role": "user", "content": [part]}]


def _mlperf_audio(columns: RecordColumns) -> str | None:
    """Find a clip of MLPerf's manifest, which has the paths of the machine that made it."""
    match columns.get("files"):
        case [{"fname": str(name)}, *_]:
            folders = columns.path.absolute().parents[:2]
            moved = (folder.joinpath(*Path(name).parts[-2:]) for folder in folders)
            return str(next(filter(Path.is_file, moved), name))
    return None


def _is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url" and "image_url" in part


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    """Leave out the nulls with which Parquet gives every part the keys of all."""
    return {key: value for key, value in fields.items() if value is not None}


def _load(columns: RecordColumns, column: str, given: Any, kind: Kind) -> Media:
    if isinstance(given, dict):  # Hugging Face's Image and Audio types
        given = given["bytes"] if given.get("bytes") is not None else given.get("path")
    if is_empty(given) or not isinstance(given, str | bytes):
        columns.fail(f"`{column}` must be a path, a URL or a file's bytes, not {given!r:.60}")
    inline = _DATA_URL.match(given) if isinstance(given, str) else None
    is_named = isinstance(given, str) and not inline
    # A URL's query and user may be secrets.
    name = re.sub(r"(?<=://)[^/]*@|(?<=\w)\?\w+=.*", "", str(given)) if is_named else "in the row"
    if not columns.reads_media:
        return Media(b"", name, kind)
    try:
        if isinstance(given, bytes):
            content = given
        elif inline:
            content = _decoded(given[inline.end() :])
        else:
            content = _fetch(given) if re.match("(?i)https?://", given) else _read(columns, given)
        if not content:
            raise ValueError("is empty. Replace it, or remove the row")
        if len(content) > limits.MEDIA_BYTES:
            raise ValueError(f"is over the limit of {limits.MEDIA_BYTES >> 20} MiB. Shrink it")
        if kind == "audio":
            return store(content, name, *_audio_type_and_seconds(content))
        mime = _image_type(content)
        mime = inline[1] if inline and inline[1].startswith("image/") else mime
        return store(data_url(content, mime), name, mime)
    except ValueError as problem:
        columns.fail(f"the {kind} {name!r:.200} {problem}" if is_named else f"`{column}` {problem}")
    except OSError as error:
        columns.fail(
            f"cannot keep the {kind} in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with room for all of the data"
        )


def _decoded(text: str) -> bytes:
    try:
        return b64decode(text)
    except ValueError:
        raise ValueError("is not valid base64. Encode it again") from None


def _read(columns: RecordColumns, name: str) -> bytes:
    name = unquote(urlsplit(name).path) if name.startswith("file://") else name.strip()
    path = columns.path.parent / name
    try:
        if path.exists() and not path.is_file():
            raise ValueError("is not a file. Name one")
        with path.open("rb") as file:
            return file.read(min(path.stat().st_size, limits.MEDIA_BYTES + 1))
    except OSError as error:
        raise ValueError(
            f"cannot be read: {error.strerror}. Give a path from the data file's folder, "
            "an http(s) URL or a `data:` URL. To send only text, rename the column"
        ) from None


@cache
def _session() -> Any:
    try:
        import requests
    except ImportError:
        raise ValueError("needs the `images` extra to be fetched: pip install requests") from None
    return requests.Session()


def _fetch(url: str) -> bytes:
    content = bytearray()
    try:
        with _session().get(url, stream=True, timeout=_FETCH_TIMEOUT_S) as response:
            if not response.ok:
                raise ValueError(f"cannot be fetched: HTTP {response.status_code}. Check the URL")
            for piece in response.iter_content(2**16):
                content += piece
                if len(content) > limits.MEDIA_BYTES:
                    break
    except OSError as error:  # The message has the whole URL.
        raise ValueError(f"cannot be fetched: {type(error).__name__}. Check the URL") from None
    return bytes(content)


def _image_type(content: bytes) -> str:
    if found := _IMAGE_TYPES.match(content):
        return f"image/{found.lastgroup}"
    raise ValueError(f"is not one of {', '.join(_IMAGE_TYPES.groupindex).upper()}. Convert it")


def _audio_type_and_seconds(content: bytes) -> tuple[str, float]:
    try:
        import soundfile
    except (ImportError, OSError):
        raise ValueError("needs the `audio` extra to be read: pip install soundfile") from None
    try:
        info = soundfile.info(io.BytesIO(content))
    except soundfile.SoundFileError:
        raise ValueError("is not WAV, FLAC, OGG or MP3. Convert it") from None
    if not info.frames:
        raise ValueError("has no samples. Replace it, or remove the row")
    return f"audio/{info.format.lower().removesuffix('ex')}", info.duration  # WAVEX is WAV.
