"""Read tool calls in OpenAI's form."""

import json
from typing import Any


def parse_json(value: Any, otherwise: Any = None) -> Any:
    """Parse `value` if it is text. Return `otherwise` for text that is not JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return otherwise


def in_openai_form(calls: Any) -> list[dict[str, Any]] | None:
    """Put each bare `name` and `arguments` under `function`. Return None if these are not calls."""
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        return None
    functions = [call.get("function", call) for call in calls]
    if all(isinstance(each, dict) and each.keys() & {"name", "arguments"} for each in functions):
        return [{"function": function} for function in functions]
    return None
