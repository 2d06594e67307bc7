"""Keeps keys out of everything that is printed or saved."""

import re
from collections.abc import Iterable

HIDDEN = "***"
_SHORTEST = 6
"""A shorter value is no real key, and hiding it would mangle ordinary words."""
_NAME = re.compile(r"auth|key|secret|passw|cookie|credential|signature|token$", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    """Of a header, flag, variable or field."""
    return bool(_NAME.search(name))


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, HIDDEN)
    return text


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
