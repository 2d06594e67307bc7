"""The backend interface: turn a `Request` into a stream of `Chunk`s."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NoReturn, Protocol

from loadgen_harness.errors import Error

PromptForm = Literal["ids", "messages", "text"]


class BackendError(Error):
    """The backend could not start, or has died. The message says why, and what to do."""


class RequestError(Exception):
    """One request failed; the backend can still serve others."""

    retry_after_s: float | None = None
    """The least wait before a retry, or None if none can succeed. Only accuracy runs retry."""
    refusal: str | None = None
    """The response's body, if a server refused the request as invalid."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One templated prompt and how to continue it."""

    input_ids: Sequence[int]
    """Empty in a run with no tokenizer."""
    max_new_tokens: int
    min_new_tokens: int = 0
    """No end-of-sequence or stop token may be chosen before this many tokens exist."""
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    seed: int | None = None
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    stop_sequence: Sequence[int] = ()
    """The harness ends the reply after these ids, so a backend holds none of its tokens back."""
    messages: Sequence[Mapping[str, object]] | None = None
    """The conversation to send in place of the ids, if that is the run's prompt form."""
    text: str | None = None
    """The templated text to send in place of the ids, if that is the run's prompt form."""
    tools: Sequence[Mapping[str, object]] | None = None
    """OpenAI's tool definitions, to send with `messages`. Ids and text have them applied."""
    cache_salt: str | None = None
    """Requests with the same salt may share a cached prefix. With None, it shares with no other."""
    session: str | None = None
    """The id of its conversation, all of whose turns go to one server."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftCounts:
    """Speculative decoding counts for one reply."""

    decode_steps: int
    """Passes of the model after the one that gave the first token."""
    drafted: Sequence[int]
    """By draft position: the steps that proposed a token there."""
    accepted: Sequence[int]
    """By draft position: the steps in which that token saved a pass."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """A server's own counts for one request. None is a count that it did not give."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ProvisionalEnd:
    """How a reply ends, as far as that is known before its stream does."""

    finish_reason: str
    output_tokens: int
    is_usage: bool
    """Whether `output_tokens` is the server's own count. If not, it is the number of ids."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Chunk:
    """Tokens that arrived together. The last chunk of a reply, and no other, has a reason."""

    token_ids: Sequence[int] = ()
    finish_reason: str | None = None
    """`stop` (the stop token is the last of `token_ids`) or `length`."""
    drafts: DraftCounts | None = None
    """Speculative decoding counts, in the last chunk."""
    text: str = ""
    """The tokens' text. The harness tokenizes the whole of it when ids are missing."""
    reasoning: str = ""
    """Text that the server sets apart as the model's thinking."""
    usage: Usage | None = None
    """The server's token counts, in the last chunk."""
    endpoint: str | None = None
    """The endpoint that serves the request. Any chunk may carry it, even an empty one."""
    sent_at: float | None = None
    """When the backend began sending, by `time.monotonic`. If None, the harness times it."""
    received_at: float | None = None
    """When the chunk arrived, by `time.monotonic`. If None, the harness times it."""
    provisional_end: ProvisionalEnd | None = None
    """Set in each chunk from the one in which a finish reason and a count are first known."""
    delay_s: float = 0.0
    """How long after the reply's last token this chunk came, if it has either kind of end."""
    has_tool_calls: bool = False
    """Whether the reply's text includes the names and arguments of tool calls."""
    tool_calls: Sequence[Mapping[str, object]] = ()
    """The whole calls in OpenAI's form, in the last chunk."""
    tool_call_spans: Sequence[tuple[int, int]] = ()
    """Where their names and arguments start and end in the reply's text, in the last chunk."""
    arrivals: Sequence[tuple[float, int]] = ()
    """If it merges chunks that came apart: each one's `received_at` and number of tokens."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftSetup:
    """How a server says that it speculates. A list holds its settings, as `name value`."""

    method: str
    head: str | None = None
    """The draft model, unless it is part of the served one."""
    top_k: int = 1
    """The branches at each step of a draft tree. A chain has 1."""
    adaptive: Sequence[str] = ()
    """Settings that vary the number of steps."""
    head_changes: Sequence[str] = ()
    """Settings that quantize or prune the head."""
    inexact: Sequence[str] = ()
    """Settings that accept drafts which exact verification would reject."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BackendInfo:
    """What a started backend reports about itself."""

    name: str
    model: str
    context_length: int | None
    """None if it is not known."""
    reserved_slots: int = 0
    """Context positions that the backend keeps for itself, beyond prompt and reply."""
    min_free_slots: int = 0
    """Context positions that a prompt must leave free, however short its reply."""
    speculative_steps: int = 0
    """The most tokens that it drafts in a step."""
    draft_setups: Sequence[DraftSetup] = ()
    """Each distinct set-up that its servers report."""
    settings: Mapping[str, object] = field(default_factory=dict)
    """Effective settings, as JSON values, for the run's record. No secrets."""
    deviations: Sequence[str] = ()
    """Each way in which the backend's set-up departs from MLPerf's rules, in words.

    A `Finding` keeps its code; plain text gets the code `backend`.
    """
    warnings: Sequence[str] = ()
    """What the user should know of its set-up, in words."""
    prompt_forms: Sequence[PromptForm] = ("ids",)
    """The prompt forms that it accepts, best first. A run uses the first that its samples have."""
    model_source: str | None = None
    """The Hugging Face name or the folder behind `model`, where that is only an alias."""
    context_flag: str = "--context-length"
    """The setting for the context length, which error messages name."""
    max_concurrency: int | None = None
    """The most requests that it can have in flight."""
    faster: str | None = None
    """One line on settings that would be faster on this machine."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BackendOptions:
    """The backend flags of the command line."""

    model: str | None = None
    urls: Sequence[str] = ()
    api: Literal["completions", "chat"] | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    extra_body: Mapping[str, object] = field(default_factory=dict)
    chat_template_kwargs: Mapping[str, object] = field(default_factory=dict)
    """To send with `Request.messages`. Ids and text have them applied already."""
    prefix_cache: bool = False
    """Whether the run measures the prefix cache. If not, it is to be defeated."""


class Backend(Protocol):
    """All calls come from one event loop, and none of them may block it."""

    async def start(self) -> BackendInfo:
        """Load, compile or connect, so that nothing is left to do once timing starts."""

    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Stream the reply. The first token is never held back; closing the stream cancels it."""

    async def watch(self) -> NoReturn:
        """Wait until the backend dies, even while it is idle, then raise `BackendError`."""

    async def close(self) -> None:
        """Release everything, promptly. Safe to call at any time, and twice."""
