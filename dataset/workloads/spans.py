"""Read OpenTelemetry's GenAI spans. Each holds a whole prompt, with its start and end."""

import json
from typing import Any

from dataset.columns.conversations import read_messages
from dataset.columns.record import RecordColumns
from dataset.columns.tools import read_tools
from dataset.types import Row
from dataset.workloads.scripts import Script, ScriptTurn
from dataset.workloads.times import read_seconds

_MESSAGES = "gen_ai.input.messages"
_OUTPUT_LENGTHS = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens")


def read_spans(trace: RecordColumns) -> Script:
    """Read one trace. A call waits for those that had ended when it began."""
    calls = []
    for span in map(trace.inner, trace.get("spans")):
        attributes = span.get("attributes")
        if isinstance(attributes, dict) and attributes.get(_MESSAGES):
            start, end = read_seconds(span, "start_time"), read_seconds(span, "end_time")
            if not start <= end:
                trace.fail("a span needs a `start_time`, and an `end_time` that is no earlier")
            calls.append((start, end, trace.inner(attributes)))
    if not calls:
        trace.fail(f"no span has `{_MESSAGES}` in its `attributes`; record the prompts too")
    calls.sort(key=lambda call: call[0])
    script: Script = []
    running, latest = list[int](), set[int]()
    for start, _, attributes in calls:
        for ended in [at for at in running if calls[at][1] <= start]:
            running.remove(ended)
            latest = latest - set(script[ended].after) | {ended}
        last_end = max((calls[at][1] for at in latest), default=calls[0][0])
        stated = attributes.filled(_OUTPUT_LENGTHS)
        row = Row(
            prompt=read_messages(trace.inner({_MESSAGES: _messages(attributes)}), _MESSAGES),
            max_new_tokens=attributes.length([*stated, "gen_ai.request.max_tokens"][0]),
            ignore_eos=bool(stated),
            path=trace.path,
            line=trace.line,
        )
        running.append(len(script))
        script.append(
            ScriptTurn(
                row=row,
                tools=read_tools(attributes, "gen_ai.tool.definitions"),
                after=tuple(sorted(latest)),
                think_s=start - last_end,
                at_s=start,
            )
        )
    return script


def _messages(attributes: RecordColumns) -> list[Any]:
    """Rewrite the `parts` of OpenTelemetry's messages in OpenAI's layout."""
    given = attributes.nested(_MESSAGES)
    if not isinstance(given, list):
        attributes.fail(f"`{_MESSAGES}` must be a JSON list of messages, not {given!r:.60}")
    if system := attributes.nested("gen_ai.system_instructions"):
        given = [
            {"role": "system", "parts" if isinstance(system, list) else "content": system},
            *given,
        ]
    messages = []
    for message in given:
        parts = message.get("parts") if isinstance(message, dict) else None
        if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
            messages.append(message)
            continue
        texts, calls = [], []
        for part in parts:
            if part.get("type") == "tool_call":
                call = {"name": part.get("name"), "arguments": _as_text(part.get("arguments", {}))}
                calls.append({"id": part.get("id"), "type": "function", "function": call})
            elif part.get("type") == "tool_call_response":
                result = _as_text(part.get("response", part.get("result")))
                messages.append({"role": "tool", "tool_call_id": part.get("id"), "content": result})
            elif part.get("type") in ("text", "reasoning"):
                texts.append(_as_text(part.get("content", part.get("text"))))
            else:
                attributes.fail(f"only text is sent; remove its {part.get('type')!r:.40} part")
        if texts or calls:
            content = "\n".join(texts)
            messages.append(
                {"role": message.get("role"), "content": content, "tool_calls": calls or None}
            )
    return messages


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
