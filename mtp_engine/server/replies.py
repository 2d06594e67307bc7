"""Format a job's output as OpenAI responses, whole or as server-sent events."""

import time
import uuid
from typing import Any

from msgspec.json import encode

from mtp_engine.server.jobs import JobMaker
from mtp_engine.server.messages import GenerationJob, Piece
from mtp_engine.server.schema import Body, ChatBody, CompletionBody
from mtp_engine.server.tool_calls import CallParser

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"

_EMPTY_CHOICE: Json = dict.fromkeys(["logprobs", "finish_reason", "matched_stop"])
_EMPTY_DELTA: Json = dict.fromkeys(["role", "content", "reasoning_content", "tool_calls"])
"""SGLang sends these keys beside hidden states, and its clients may index them."""


def event(data: object) -> bytes:
    return b"data: %b\n\n" % encode(data)


class ResponseBuilder:
    def __init__(self, body: Body, job: GenerationJob, served: JobMaker) -> None:
        self._body, self._job, self._spell = body, job, served.vocabulary.spell
        self._has_prefix_cache = served.has_prefix_cache
        self._is_chat = is_chat = isinstance(body, ChatBody)
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if is_chat else "text_completion",
            "created": int(time.time()),
            "model": served.model,
        }
        self._prompt_tokens, self._tokens = sum(map(len, job.prompts)), 0
        self._cached_tokens = 0
        self._begun: set[int] = set()
        self._hidden: dict[int, list[float]] = {}
        self._parsers: list[CallParser] = []
        if isinstance(body, ChatBody) and body.may_call_tools:
            schemas, parallel = body.tool_schemas(), body.parallel_tool_calls
            self._parsers = [
                CallParser(schemas, job.call_opening, parallel=parallel) for _ in range(job.n)
            ]

    def whole(self, pieces: list[Piece]) -> Json:
        joined = [Piece(index) for index in range(self._job.choices)]
        for piece in pieces:
            joined[piece.index].extend(piece)
        choices = list(map(self._choice, joined))
        for index, state in self._hidden.items():
            choices[index]["hidden_states"] = state
        return self._head | self._chat_prompt() | {"choices": choices, "usage": self._last_usage()}

    def events(self, pieces: list[Piece]) -> bytes:
        events = []
        for piece in pieces:
            head = self._head if self._begun else self._head | self._chat_prompt()
            chunk = head | {"choices": [self._choice(piece)]}
            if self._body.stream_options.continuous_usage_stats:
                chunk["usage"] = self._usage()
            events.append(event(chunk))
        return b"".join(events)

    def last_events(self) -> bytes:
        """Return the closing events in SGLang's order: hidden states, then usage."""
        chunks = []
        for index, state in sorted(self._hidden.items()):
            own: Json = {"hidden_states": state}
            own = {"delta": _EMPTY_DELTA | own} if self._is_chat else {"text": ""} | own
            chunks.append(self._head | {"choices": [{"index": index} | _EMPTY_CHOICE | own]})
        if self._body.stream_options.include_usage:
            chunks.append(self._head | {"choices": [], "usage": self._last_usage()})
        return b"".join(map(event, chunks)) + DONE

    def _choice(self, piece: Piece) -> Json:
        """Format a piece as a choice, and record its usage and hidden states."""
        is_first, end = piece.index not in self._begun, piece.end
        self._begun.add(piece.index)
        self._tokens += len(piece.token_ids)
        if end and not piece.index % self._job.n:  # The usage counts each prompt once.
            self._cached_tokens += end.cached_tokens
        if end and end.hidden_states is not None:
            self._hidden[piece.index] = end.hidden_states[-1].tolist()
        choice: Json = {"index": piece.index}
        if self._is_chat:
            role = {"role": "assistant"} if is_first else {}
            choice["delta" if self._body.stream else "message"] = role | self._message(piece)
        else:
            choice["text"] = piece.text
        choice["logprobs"] = self._logprobs(piece) if piece.logprobs else None
        choice["finish_reason"] = end and end.finish_reason
        if choice["finish_reason"] == "stop" and self._parsers and self._parsers[piece.index].calls:
            choice["finish_reason"] = "tool_calls"
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
            if is_first and not self._is_chat:
                choice["prompt_token_ids"] = self._job.prompts[piece.index // self._job.n]
        return choice

    def _message(self, piece: Piece) -> Json:
        if not self._parsers:
            return {"content": piece.text}
        content, calls = self._parsers[piece.index].feed(piece.text, is_last=bool(piece.end))
        if not self._body.stream:
            for call in calls:
                del call["index"]
        return {"content": content or None, "tool_calls": calls} if calls else {"content": content}

    def _chat_prompt(self) -> Json:
        """Return a chat's prompt ids, which go beside the choices, as in vLLM."""
        is_wanted = self._is_chat and self._body.return_token_ids
        return {"prompt_token_ids": self._job.prompts[0]} if is_wanted else {}

    def _logprobs(self, piece: Piece) -> Json:
        rows = list(zip(piece.token_ids, piece.logprobs, strict=True))
        if self._is_chat:
            return {
                "content": [
                    self._entry(token, chosen)
                    | {"top_logprobs": [self._entry(*pair) for pair in top.items()]}
                    for token, (chosen, top) in rows
                ]
            }
        return {
            "tokens": [self._name(token) for token in piece.token_ids],
            "token_logprobs": [chosen for chosen, _ in piece.logprobs],
            "top_logprobs": [
                {self._name(each): value for each, value in (top | {token: chosen}).items()}
                for token, (chosen, top) in rows
            ],
            "text_offset": piece.offsets,
        }

    def _name(self, token: int) -> str:
        by_id = isinstance(self._body, CompletionBody) and self._body.return_tokens_as_token_ids
        return f"token_id:{token}" if by_id else self._spell(token)[0]

    def _entry(self, token: int, logprob: float) -> Json:
        text, raw = self._spell(token)
        return {"token": text, "logprob": logprob, "bytes": raw}

    def _last_usage(self) -> Json:
        details = {"prompt_tokens_details": {"cached_tokens": self._cached_tokens}}
        return self._usage() | (details if self._has_prefix_cache else {})

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": self._prompt_tokens + self._tokens,
        }
