"""Keeps keys out of everything that is printed or saved."""

import json
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

HIDDEN = "***"
_SHORTEST = 6
"""A shorter value is no real key, and hiding it would mangle ordinary words."""
_NAME = re.compile(r"auth|key|secret|passw|cookie|credential|signature|token$", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    """Of a header, flag, variable or field."""
    return bool(_NAME.search(name))


def redact(text: str, secrets: Iterable[str]) -> str:
    """Also where JSON or a URL has escaped them."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            escaped = json.dumps(secret)[1:-1]
            in_url = (quote(secret, safe, errors="replace") for safe in ("", "/"))
            for form in (secret, escaped, escaped.replace("/", r"\/"), *in_url):
                text = text.replace(form, HIDDEN)
    return text


def secrets_in(value: object) -> Iterator[str]:
    """The text that `without_secrets` hides."""
    if isinstance(value, list):
        for item in value:
            yield from secrets_in(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from (
                [item] if isinstance(item, str) and is_secret_name(name) else secrets_in(item)
            )


def without_secrets(value: object) -> object:
    """A JSON value with the text of its secret fields hidden."""
    if isinstance(value, list):
        return list(map(without_secrets, value))
    if not isinstance(value, dict):
        return value
    return {
        name: HIDDEN if isinstance(item, str) and is_secret_name(name) else without_secrets(item)
        for name, item in value.items()
    }
