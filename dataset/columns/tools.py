"""Read the tools that a row offers the model."""

import json
from typing import Any

from dataset.columns.record import RecordColumns


def read_tools(columns: RecordColumns, column: str = "tools") -> list[dict[str, Any]] | None:
    """Read tool definitions, and wrap a bare function as OpenAI's chat API does."""
    if not columns.filled([column]):
        return None
    tools = columns.nested(column)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        return None  # The warning about unused columns names it.
    columns.use("tools", column)
    if columns.get("tool_choice") == "auto":
        columns.use("tools", "tool_choice")
    # Through JSON, so that numbers lose the spelling that the reader keeps with them.
    columns.check_encodable(text := json.dumps(tools, ensure_ascii=False, default=str), column)
    wrapped = [
        {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
        if "name" in tool
        else tool
        for tool in json.loads(text)
    ]
    return wrapped or None
