"""Request bodies with images or audio, which are never put together in memory."""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from backends.http.address import Address
from loadgen_harness.media import Media

_MARK = secrets.token_hex(16)
"""Text that no prompt or file holds: a form's boundary, and an image's place in JSON."""


class Upload(NamedTuple):
    parts: Sequence[bytes | Media]
    content_type: str = "application/json"

    def head(self, address: Address, path: str) -> bytes:
        """Build the request line and the headers."""
        head = address.request(path, b"").removesuffix(b"0\r\n\r\n")
        head = head.replace(b"type: application/json", f"type: {self.content_type}".encode(), 1)
        return b"%b%d\r\n\r\n" % (head, sum(map(len, self.parts)))

    def pieces(self) -> Iterator[bytes]:
        for part in self.parts:
            yield from part.pieces() if isinstance(part, Media) else [part]


def encode_body(body: Mapping[str, object]) -> bytes | Upload:
    """Encode a body as a form if it has a `file`, and else as JSON."""
    if isinstance(file := body.get("file"), Media):
        return _form({name: value for name, value in body.items() if name != "file"}, file)
    images: list[Media] = []

    def mark(image: Media) -> str:
        images.append(image)
        return _MARK

    text = msgspec.json.encode(body, enc_hook=mark)
    if not images:
        return text
    first, *rest = text.split(_MARK.encode())
    parts: list[bytes | Media] = [first]
    for image, after in zip(images, rest, strict=True):
        parts += image, after
    return Upload(parts)


def _form(fields: Mapping[str, object], file: Media) -> Upload:
    start = f"--{_MARK}\r\nContent-Disposition: form-data; name="
    text = "".join(
        f"{start}{json.dumps(name)}\r\n\r\n{each if type(each) is str else json.dumps(each)}\r\n"
        for name, value in fields.items()
        for each in (value if isinstance(value, list) else [value])
        if each is not None
    )
    # Servers go by the file name's extension.
    name = file.mime.replace("/", ".")
    text += f'{start}"file"; filename="{name}"\r\nContent-Type: {file.mime}\r\n\r\n'
    end = f"\r\n--{_MARK}--\r\n"
    return Upload([text.encode(), file, end.encode()], f"multipart/form-data; boundary={_MARK}")
