"""Report which column became what, and which unused ones could have changed the run."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from dataset import names
from dataset.columns.record import RecordColumns, is_empty
from dataset.formats.records import fold

# fmt: off
_SAMPLING = ("temperature", "top_p", "top_k")
_REQUEST_FIELDS = (
    "tool_choice", "functions", "function", "tool_definitions", "response_format",
    "json_schema", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "stop",
    "stop_sequences", "stop_token_ids", "n", "seed", "min_p", "min_tokens", "logit_bias",
    "logprobs", "frequency_penalty", "presence_penalty", "repetition_penalty", "reasoning_effort",
    "thinking", "sampling_params", "generation_config", "params", "parameters", "extra_body",
    "extra_request_body",
)
_VIDEO = ("video", "videos", "video_url", "video_path")
# fmt: on
_TIMES = ("timestamp", "delay", "arrival_time", "think_time")
_SESSIONS = ("session_id", "conversation_id", "parent_chat_id")
_OTHER_PROMPTS = ("prompt", "messages", "text_input", *names.CONVERSATIONS, *names.TEXTS)
_OPTION = re.compile(r"(option|choice|answer|ans|op|ending|distractor)([a-j]|\d\d?)|[a-e]")

_AS_QUESTION = "name the prompt's column `question`, leave out --prompt-column, and"
_FOR_OPTIONS = f"{_AS_QUESTION} list the options in `choices`"
_FOR_CONTEXT = f"{_AS_QUESTION} give one `context`, as text"
_FOR_SYSTEM = "give one `system`, as text, beside a prompt that is templated and has no system turn"
_FOR_TURNS = "put the whole conversation in `messages`"
_FOR_PROMPT = "send it instead with --prompt-column, or join it to the prompt in the file"
_FOR_REQUEST = "set it for all rows with --api chat and --extra-body"
_FOR_REFERENCE = "write it as text or a list of texts, and name it with --reference-column"
_ADVICE = {
    _FOR_OPTIONS: (*names.CHOICES, "endings"),
    _FOR_CONTEXT: (*names.CONTEXTS, "contexts", "passages", "documents", "retrieved_contexts"),
    _FOR_SYSTEM: names.SYSTEM,
    "list them as objects in OpenAI's form, beside a prompt that is templated": ("tools",),
    _FOR_TURNS: (*names.HISTORIES, *_SESSIONS, "turns"),
    _FOR_PROMPT: _OTHER_PROMPTS,
    _FOR_REQUEST: _REQUEST_FIELDS,
    _FOR_REFERENCE: tuple(name for group in names.REFERENCES for name in group),
    "set it for all rows with --temperature, --top-p or --top-k": _SAMPLING,
    "set it for all rows with --chat-template-kwargs": ("chat_template_kwargs", "enable_thinking"),
    "give one output length, as a whole number in `max_new_tokens`": names.OUTPUT_LIMITS,
    "video is not sent, so describe it in the prompt": _VIDEO,
    "give one column of images, beside a prompt that is templated": names.IMAGES,
    "audio is only transcribed, so give one file in `audio` and no prompt": (
        *names.AUDIO,
        "audios",
    ),
    "arrivals are not replayed; set their rate with --scenario Server --target-qps": _TIMES,
    "remove the prompt's column to get synthetic prompts that share these blocks": ("hash_ids",),
}
_BY_NAME = {fold(name): advice for advice, columns in _ADVICE.items() for name in columns}
_PARTS_OF_PROMPT = (_FOR_OPTIONS, _FOR_CONTEXT, _FOR_SYSTEM, _FOR_PROMPT)
_MOST_LISTED = 12


@lru_cache(maxsize=4096)
def _advice(column: str) -> str | None:
    return _FOR_OPTIONS if _OPTION.fullmatch(fold(column)) else _BY_NAME.get(fold(column))


def has_parts_of_prompt(columns: RecordColumns) -> bool:
    """Tell whether a row has options or a context, which --prompt-column would leave out."""
    filled = columns.filled(columns.record)
    return any(_advice(column) in (_FOR_OPTIONS, _FOR_CONTEXT) for column in filled)


@dataclass(slots=True)
class ColumnUsage:
    """What became of each column, over all the rows that have been read."""

    is_prompt_chosen: bool
    _roles: dict[str, dict[str, None]] = field(default_factory=dict)
    _others: dict[str, None] = field(default_factory=dict)
    _advised: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The advice for an unused column, and the first line where it is filled."""

    def add(self, columns: RecordColumns, sent: str | None, *, has_reference: bool) -> None:
        """Add a row. `sent` is its text, or None if the prompt was made of the other columns."""
        for column, role in columns.roles.items():
            self._roles.setdefault(role, {})[column] = None
        if columns.has_later_turns:
            self._advised.setdefault("Each turn after the first", (_FOR_TURNS, columns.line))
        for column, value in columns.record.items():
            if column == "extra" and isinstance(value, dict):  # aiperf's fields for the request
                for name in filter(_is_request_field, value):
                    self._advised.setdefault(f"`extra.{name}`", (_FOR_REQUEST, columns.line))
            if column in columns.roles or is_empty(value) or value == {}:
                continue
            self._others[column] = None
            advice = _advice(column)
            is_sent = sent is None or (isinstance(value, str) and value.strip() in sent)
            if not (
                advice is None
                or (advice in _PARTS_OF_PROMPT and is_sent)
                or (advice == _FOR_PROMPT and self.is_prompt_chosen)
                or (advice == _FOR_REFERENCE and has_reference)
            ):
                self._advised.setdefault(f"`{column}`", (advice, columns.line))

    def description(self) -> str:
        parts = [f"{role} from {_listed(list(found))}" for role, found in self._roles.items()]
        used = {column for found in self._roles.values() for column in found}
        if others := [column for column in self._others if column not in used]:
            parts.append(f"not used: {_listed(others)}")
        return f"Columns: {'; '.join(parts)}"

    def warning(self) -> str | None:
        by_advice: dict[str, list[str]] = {}
        for label, (advice, _) in self._advised.items():
            by_advice.setdefault(advice, []).append(label)
        parts = [
            f"{', '.join(labels)} (first on line {self._advised[labels[0]][1]}): {advice}"
            for advice, labels in by_advice.items()
        ]
        return f"some data is not used. {'. '.join(parts)}" if parts else None


def _is_request_field(name: str) -> bool:
    return name in (*_SAMPLING, *_REQUEST_FIELDS, *names.OUTPUT_LIMITS, "ignore_eos", "tools")


def _listed(columns: list[str]) -> str:
    more = f" and {len(columns) - _MOST_LISTED:,} more" if len(columns) > _MOST_LISTED else ""
    return ", ".join(f"`{column:.40}`" for column in columns[:_MOST_LISTED]) + more
