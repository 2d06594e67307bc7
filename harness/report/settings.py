"""Nested settings as rows of text."""

import json
from collections.abc import Mapping
from typing import Any

from harness.report.page import Table, clipped

_LONGEST = 600


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """By dotted name. What is not set is left out."""
    flat: dict[str, str] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        elif value and isinstance(value, list) and all(isinstance(item, dict) for item in value):
            flat |= flattened({str(i): item for i, item in enumerate(value)}, f"{prefix}{key}.")
        elif value is not None:
            flat[f"{prefix}{key}"] = _as_text(value)
    return flat


def settings_table(heading: str, values: Mapping[str, Any]) -> list[Table]:
    rows = [(key, clipped(text, _LONGEST)) for key, text in flattened(values).items()]
    return [Table((heading, "Value"), rows, numeric=False)] if rows else []


def _as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
