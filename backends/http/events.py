"""Parse the stream events of the OpenAI, llama.cpp and Ollama APIs."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import add
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.json import Decoder

from backends.http.tool_calls import ToolCallJoiner
from loadgen_harness.backend import DraftCounts, RequestError, Usage

_LONGEST_CAUSE = 400
_MOST_POSITIONS = 256
_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_TokenId = _Count
Arrival = tuple[float, int, int, int]
"""An event's time, its number of ids and of characters, and the server's running count."""


class ParsedReply:
    """A reply as far as it has been read. The lists hold what has not been passed on."""

    __slots__ = (
        "by_position",
        "calls",
        "decode_steps",
        "finish_reason",
        "ids",
        "in_thought",
        "pieces_taken",
        "reasoning",
        "running_count",
        "running_usage",
        "text",
        "text_taken",
        "usage",
    )

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.finish_reason: str | None = None
        self.usage: Usage | None = None
        self.pieces_taken = 0
        """The number of items that have left the lists."""
        self.running_usage: tuple[_Usage | None, int] = None, 0
        """The last counts before the finish reason, and the number of pieces that they cover."""
        self.running_count = 0
        """The output tokens in `running_usage`."""
        self.text_taken = 0
        """The number of characters that have left `text`."""
        self.calls: ToolCallJoiner | None = None
        self.in_thought = False
        """Whether Gemini has yet to close its <thought> tag."""
        self.decode_steps: Callable[[int], int] | None = None
        """Maps the output token count to decode steps, if the server speculates."""
        self.by_position: tuple[Sequence[int], Sequence[int]] = (), ()
        """The drafted and the accepted tokens at each draft position."""

    def pieces(self) -> int:
        return len(self.ids) + len(self.text) + len(self.reasoning)

    def add_plain(self, tokens: "Sequence[PlainToken]") -> Iterator[Arrival]:
        """Add many events at once, as `read_openai` would one by one."""
        times, ids, texts, thoughts, usages = zip(*tokens, strict=True)
        self.ids += chain.from_iterable(ids)
        self.text += filter(None, texts)
        self.reasoning += filter(None, thoughts)
        counts = [(usage and usage.completion_tokens) or 0 for usage in usages]
        if usages[-1]:
            self.running_usage = usages[-1], self.pieces_taken + self.pieces()
            self.running_count = counts[-1]
        lengths = map(add, map(len, texts), map(len, thoughts))
        return zip(times, map(len, ids), lengths, counts, strict=True)

    def final_usage(self) -> Usage | None:
        usage, covered = self.running_usage
        is_current = covered == self.pieces_taken + self.pieces()
        return self.usage or (_as_usage(usage) if is_current else None)

    def drafts(self) -> DraftCounts | None:
        if not (self.decode_steps and self.usage and self.usage.output_tokens):
            return None
        steps = self.decode_steps(self.usage.output_tokens)
        drafted, accepted = self.by_position
        return DraftCounts(decode_steps=max(steps, 0), drafted=drafted, accepted=accepted)


EventReader = Callable[[bytes, ParsedReply], None]


class _Part(Struct, gc=False):
    """An item of a list of content or of reasoning. Images and encrypted items have no text."""

    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[_Part] | None" = None
    summary: "str | list[_Part] | None" = None


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None


class _ToolCall(Struct, gc=False):
    index: int | None = None
    id: Any = None
    function: _Function | None = None
    custom: _Function | None = None


class _Audio(Struct, gc=False):
    transcript: str | None = None


class _Delta(Struct, gc=False):
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[_Part] | None = None
    thinking_blocks: list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None
    audio: _Audio | None = None
    extra_content: Any = None


class _Choice(Struct, gc=False):
    text: str | None = None
    token_ids: list[_TokenId] | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None
    avg_decoded_tokens_per_iter: float | None = None


class _Details(Struct, gc=False):
    cached_tokens: _Count | None = None
    reasoning_tokens: _Count | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    total_tokens: _Count | None = None
    prompt_cache_hit_tokens: _Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Timings(Struct, gc=False):
    cache_n: _Count | None = None
    draft_n_accepted: _Count = 0


class _Verifications(Struct, gc=False):
    spec_verify_ct: _Count = 0
    spec_num_proposed_drafts: _Count | None = None
    spec_correct_drafts_histogram: list[_Count] | None = None


class _VllmSpeculation(Struct, gc=False):
    acceptance_histogram: list[_Count] | None = None


class _VllmMetrics(Struct, gc=False):
    speculative_decoding: _VllmSpeculation | None = None


class _SglangExtension(Struct, gc=False):
    spec_tokens_details: _Verifications | list[_Verifications] | None = None


class _OpenAiEvent(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    sglext: _SglangExtension | None = None
    metrics: _VllmMetrics | list[Any] | str | float | None = None  # Others use the name too.
    error: Any = None
    message: Any = None
    detail: Any = None


class _PlainDelta(Struct, gc=False, forbid_unknown_fields=True):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: None = None


class _PlainChoice(Struct, gc=False):
    text: str | None = None
    token_ids: tuple[_TokenId, ...] | None = None
    delta: _PlainDelta | None = None
    message: None = None
    finish_reason: None = None


class _PlainEvent(Struct, gc=False):
    """An OpenAI event in the middle of a reply. Any that `read_openai` must see fails to decode."""

    choices: tuple[_PlainChoice]
    usage: _Usage | None = None
    error: None = None


PlainToken = tuple[float, Sequence[int], str, str, _Usage | None]
"""A plain event's time, ids, text, reasoning and usage."""


class _LlamaCppEvent(Struct, gc=False):
    content: str = ""
    tokens: list[_TokenId] | None = None
    stop: bool = False
    stop_type: str = ""
    tokens_predicted: _Count | None = None
    tokens_evaluated: _Count | None = None
    timings: _Timings | None = None
    error: Any = None


class _OllamaMessage(Struct, gc=False):
    content: str = ""
    thinking: str = ""
    tool_calls: list[_ToolCall] | None = None


class _OllamaEvent(Struct, gc=False):
    response: str = ""
    thinking: str = ""
    message: _OllamaMessage | None = None
    done_reason: str | None = None
    prompt_eval_count: _Count | None = None
    eval_count: _Count | None = None
    error: Any = None


_decode_openai = Decoder(_OpenAiEvent).decode
decode_plain = Decoder(_PlainEvent).decode
_decode_llamacpp = Decoder(_LlamaCppEvent).decode
_decode_ollama = Decoder(_OllamaEvent).decode


def read_openai(data: bytes, reply: ParsedReply) -> None:
    """Parse an event of /v1/completions or /v1/chat/completions."""
    event = _decode_openai(data)
    if event.error or (event.choices is None and (event.message or event.detail)):
        raise _reported(data)
    for choice in event.choices or ():
        if choice.token_ids:
            reply.ids += choice.token_ids
        if choice.text:
            reply.text.append(choice.text)
        elif delta := choice.delta or choice.message:
            if content := delta.content:
                if type(content) is str and not (delta.extra_content or reply.in_thought):
                    reply.text.append(content)
                elif isinstance(content, list):
                    _read_parts(content, reply)
                else:
                    _read_gemini(content, delta.extra_content, reply)
            if thought := delta.reasoning_content or delta.reasoning:
                reply.reasoning.append(thought)
            # Gateways repeat the reasoning in these lists, so they count only where it is missing.
            elif parts := delta.reasoning_details or delta.thinking_blocks:
                reply.reasoning += filter(None, [_text_of(parts)])
            if delta.tool_calls or delta.function_call or delta.refusal or delta.audio:
                _read_other_output(delta, reply)
        if choice.finish_reason:
            if choice.error:
                raise _reported(json.dumps(choice.error).encode())
            reply.finish_reason = choice.finish_reason.lower()
            if (pace := choice.avg_decoded_tokens_per_iter or 0) >= 1:
                reply.decode_steps = _steps_at(pace)
    if reply.finish_reason:
        _read_totals(event, reply)
    elif event.usage:
        reply.running_usage = event.usage, reply.pieces_taken + reply.pieces()
        reply.running_count = event.usage.completion_tokens or 0


def _read_parts(parts: list[_Part], reply: ParsedReply) -> None:
    for part in parts:
        if text := _text_of([part]):
            is_thought = part.type in ("thinking", "reasoning")
            (reply.reasoning if is_thought else reply.text).append(text)


def _text_of(parts: str | list[_Part] | None) -> str:
    if not isinstance(parts, list):
        return parts or ""
    return "".join(
        _text_of(part.text or part.refusal or part.thinking or part.summary) for part in parts
    )


def _read_gemini(content: str, extra: object, reply: ParsedReply) -> None:
    """Split off Gemini's thinking: flagged content, in tags that the next content closes."""
    thought = ""
    match extra:
        case {"google": {"thought": True}}:
            thought, closed, content = content.removeprefix("<thought>").partition("</thought>")
            reply.in_thought = not closed
        case _ if reply.in_thought:
            content, reply.in_thought = content.removeprefix("</thought>"), False
    reply.reasoning += filter(None, [thought])
    reply.text += filter(None, [content])


def _read_other_output(delta: _Delta, reply: ParsedReply) -> None:
    """Add a refusal, a transcript and tool calls to the text: the model generated them too."""
    reply.text += filter(None, [delta.refusal, (delta.audio or _Audio()).transcript])
    older = [_ToolCall(function=delta.function_call)] if delta.function_call else []
    _read_calls(delta.tool_calls or older, reply)


def _read_calls(calls: list[_ToolCall], reply: ParsedReply) -> None:
    for call in calls:
        function = call.function or call.custom or _Function()
        given = (function.input or "") if function.arguments is None else function.arguments
        arguments = given if isinstance(given, str) else json.dumps(given)
        at = reply.text_taken + sum(map(len, reply.text))
        reply.calls = reply.calls or ToolCallJoiner()
        if text := reply.calls.add(call.index, call.id, function.name or "", arguments, at):
            reply.text.append(text)


def _as_usage(usage: _Usage | None) -> Usage | None:
    if not (usage and (usage.prompt_tokens or usage.completion_tokens)):
        return None  # Some servers send zeros.
    cached = (usage.prompt_tokens_details or _Details()).cached_tokens
    reasoning = (usage.completion_tokens_details or _Details()).reasoning_tokens
    if not (reasoning or cached) and usage.prompt_tokens and usage.completion_tokens:
        # Gemini's thinking shows only in the total.
        rest = (usage.total_tokens or 0) - usage.prompt_tokens - usage.completion_tokens
        reasoning = rest if rest > 0 else reasoning
    return Usage(
        input_tokens=usage.prompt_tokens,
        output_tokens=usage.completion_tokens or None,
        cached_tokens=usage.prompt_cache_hit_tokens or cached,
        reasoning_tokens=reasoning,
    )


def _read_totals(event: _OpenAiEvent, reply: ParsedReply) -> None:
    reply.usage = _as_usage(event.usage) or reply.usage
    if event.timings:
        reply.decode_steps = _steps_saving(event.timings.draft_n_accepted)
    details = event.sglext and event.sglext.spec_tokens_details
    if isinstance(details, _Verifications) and (steps := details.spec_verify_ct):
        reply.decode_steps = lambda _: steps
        if histogram := details.spec_correct_drafts_histogram:
            positions = (details.spec_num_proposed_drafts or 0) // steps
            reply.by_position = _by_position(histogram, positions)
    speculation = isinstance(event.metrics, _VllmMetrics) and event.metrics.speculative_decoding
    if speculation and (histogram := speculation.acceptance_histogram):
        reply.by_position = _by_position(histogram, 0)
        # The histogram omits the steps that drafted nothing.
        drafting, accepted = sum(histogram), sum(reply.by_position[1])
        reply.decode_steps = lambda tokens: max(tokens - 1 - accepted, drafting)


def _by_position(histogram: Sequence[int], positions: int) -> tuple[list[int], list[int]]:
    """Count drafted and accepted tokens, given the steps that accepted 0, 1, 2 ... drafts."""
    positions = min(max(positions, len(histogram) - 1), _MOST_POSITIONS)
    return [sum(histogram)] * positions, [sum(histogram[at + 1 :]) for at in range(positions)]


def read_llamacpp(data: bytes, reply: ParsedReply) -> None:
    """Parse an event of llama.cpp's own /completion."""
    event = _decode_llamacpp(data)
    if event.error:
        raise _reported(data)
    reply.ids += event.tokens or ()
    if event.content:
        reply.text.append(event.content)
    if event.stop:
        timings = event.timings or _Timings()
        reasons = {"eos": "stop", "word": "stop", "limit": "length"}
        reply.finish_reason = reasons.get(event.stop_type, event.stop_type)
        reply.decode_steps = _steps_saving(timings.draft_n_accepted)
        reply.usage = Usage(
            input_tokens=event.tokens_evaluated,
            output_tokens=event.tokens_predicted,
            cached_tokens=timings.cache_n,
        )


def read_ollama(data: bytes, reply: ParsedReply) -> None:
    """Parse a line of Ollama's own /api/chat or /api/generate."""
    event = _decode_ollama(data)
    if event.error:
        raise _reported(data)
    if text := event.message.content if event.message else event.response:
        reply.text.append(text)
    if thought := (event.message or event).thinking:
        reply.reasoning.append(thought)
    if event.message and event.message.tool_calls:
        _read_calls(event.message.tool_calls, reply)
    if event.done_reason:
        reply.finish_reason = event.done_reason
        reply.usage = Usage(input_tokens=event.prompt_eval_count, output_tokens=event.eval_count)


def _steps_at(tokens_per_pass: float) -> Callable[[int], int]:
    return lambda tokens: round(tokens / tokens_per_pass) - 1


def _steps_saving(accepted: int) -> Callable[[int], int]:
    return lambda tokens: tokens - 1 - accepted


def _reported(data: bytes) -> RequestError:
    return RequestError(f"the server sent an error: {error_text(data.decode(errors='replace'))}")


def error_text(body: str) -> str:
    """Extract the message from any server's error body, as one printable line."""
    value: Any = body
    with suppress(ValueError, RecursionError):
        value = json.loads(body)
    for key in ("error", "detail", "message"):
        if isinstance(value, dict) and value.get(key):
            value = value[key]
    text = value if isinstance(value, str) else json.dumps(value)
    return " ".join("".join(c if c.isprintable() else " " for c in text[:10_000]).split())


def shorten(cause: str) -> str:
    return cause if len(cause) <= _LONGEST_CAUSE else f"{cause[:_LONGEST_CAUSE]}..."
