"""The bodies of the two routes. A field that is not known here is refused."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from mtp_engine.server.errors import ApiError

MAX_CHOICES = 128

_Positive = Annotated[int, Meta(ge=1)]
_TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]

_NEUTRAL: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "logit_bias": ({},),
    "min_p": (0,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
}
"""Fields that one route or both lack, and the values at which they have no effect."""
_INERT = {
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
"""Fields that are ignored, since no value of theirs could change a reply."""


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(Struct, kw_only=True):
    model: str | None = None
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=256)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    stream_interval: _Positive = 1
    return_token_ids: bool = False
    return_hidden_states: bool | Literal["last"] = False
    cache_salt: str = ""


class CompletionBody(Body, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: _TopLogprobs | None = None
    return_tokens_as_token_ids: bool = False
    add_special_tokens: bool = True


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Function(Struct):
    """A tool's definition, a call to it or a choice of it."""

    name: Annotated[str, Meta(pattern=r'\A[^"\\<>\n]+\Z')]
    parameters: dict[str, Any] | None = None
    arguments: str | dict[str, Any] | None = None


class FunctionItem(Struct):
    function: Function
    type: Literal["function"] = "function"
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[FunctionItem] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    audio: None = None
    function_call: None = None

    def __post_init__(self) -> None:
        if self.role != "assistant" and self.content is None:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise ValueError("only an assistant message can have tool_calls or reasoning_content")


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[dict[str, Any]] = []
    """As they were sent, since a template prints every key in its order."""
    tool_choice: Literal["none", "auto", "required"] | FunctionItem = "auto"
    parallel_tool_calls: bool = True

    def __post_init__(self) -> None:
        names, choice = self.tool_schemas(), self.tool_choice
        if choice == "required" and not names:
            raise ApiError(400, 'tool_choice "required" needs tools', param="tool_choice")
        if isinstance(choice, FunctionItem) and choice.function.name not in names:
            message = f"tool_choice names `{choice.function.name:.100}`, which is not in tools"
            raise ApiError(400, message, param="tool_choice")

    @property
    def may_call_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    def tool_schemas(self) -> dict[str, dict[str, Any]]:
        """Return the schema of each tool's parameters, by its name."""
        try:
            tools = msgspec.convert(self.tools, list[FunctionItem])
        except msgspec.ValidationError as error:
            raise ApiError(400, str(error).replace("`$", "`$.tools"), param="tools") from None
        return {tool.function.name: tool.function.parameters or {} for tool in tools}


_B = TypeVar("_B", bound=Body)


def parse(data: bytes, kind: type[_B]) -> _B:
    """Parse a request body. A field that is null counts as absent."""
    try:
        raw = msgspec.json.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(raw, dict):
        raise ApiError(400, "the body must be a JSON object")
    fields = {name: value for name, value in raw.items() if value is not None}
    for name, value in fields.items():
        if not (name in kind.__struct_fields__ or name in _INERT):
            _check_neutral(name[:100], value)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)|field `(\w+)`$", str(error))
        raise ApiError(400, str(error), param=named and (named[1] or named[2])) from None


def _check_neutral(name: str, value: object) -> None:
    allowed = _NEUTRAL.get(name, ())
    if value not in allowed:
        other = f", or set it to {msgspec.json.encode(allowed[0]).decode()}" if allowed else ""
        message = f"{name} is not supported. Leave it out{other}"
        raise ApiError(400, message, param=name, code="unsupported_parameter")
