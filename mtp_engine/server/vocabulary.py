"""The model's tokenizer: encode prompts, and decode single tokens."""

import functools
import inspect
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from loadgen_harness.errors import SetupError
from loadgen_harness.token_limit import is_far_over
from mtp_engine.server.errors import ApiError
from mtp_engine.server.schema import ChatBody, Function, FunctionItem, Message
from mtp_engine.server.text import BROKEN
from mtp_engine.server.tool_calls import OPEN, call_opening

_EXAMPLE = "example_tool_0"
_EXAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": _EXAMPLE,
        "description": "An example.",
        "parameters": {"type": "object", "properties": {}},
    },
}
_EXAMPLE_CALL = FunctionItem(Function(_EXAMPLE), id="123456789")


class Vocabulary:
    def __init__(self, model: str, revision: str | None = None) -> None:
        self._templates = _load(model, revision)
        self.tokenizer = self._templates.backend_tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._lead = self.encode("a", add_special_tokens=False)
        self.spell = functools.cache(self._spell)
        self.is_call_tag_special = OPEN not in self.tokenizer.decode(
            self.encode(OPEN, add_special_tokens=False), skip_special_tokens=True
        )
        self._takes_tools, self._example = False, ""
        with suppress(ApiError):  # This also compiles the template before a request waits for it.
            chat = ChatBody(messages=[Message("user", "a")], tools=[_EXAMPLE_TOOL])
            self._takes_tools = _EXAMPLE in self._render(chat)
            chat.messages.append(Message("assistant", tool_calls=[_EXAMPLE_CALL]))
            self._example = self._render(chat)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch form releases the GIL.
        [encoding] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_prompt(self, text: str, limit: int, param: str, *, special: bool) -> list[int]:
        """Encode a prompt, or refuse one over `limit` tokens without encoding all of it."""
        if not is_far_over(text, limit, functools.partial(self.encode, add_special_tokens=False)):
            ids = self.encode(text, add_special_tokens=special)
            if len(ids) <= limit:
                return ids
        message = f"the prompt exceeds the maximum context length of {limit}. Shorten the prompt"
        raise ApiError(400, message, param=param, code="context_length_exceeded")

    def encode_chat(self, body: ChatBody, limit: int) -> tuple[list[int], str]:
        """Return the prompt, and the start of a call with which it ends if one is demanded."""
        text, opening = self._render(body), ""
        if not self._takes_tools and (body.tools or any(m.tool_calls for m in body.messages)):
            message = "tools are not supported by this model, whose chat template omits them"
            raise ApiError(400, message, param="tools" if body.tools else "messages")
        if body.tool_choice not in ("none", "auto"):
            name = None if isinstance(body.tool_choice, str) else body.tool_choice.function.name
            if not (opening := call_opening(self._example, _EXAMPLE, name) or ""):
                message = 'the server cannot begin a call in this model\'s format. Use "auto"'
                raise ApiError(400, message, param="tool_choice")
            if text.rstrip().endswith("<think>"):
                text += "\n</think>\n\n"
        return self.encode_prompt(text + opening, limit, "messages", special=False), opening

    def _render(self, body: ChatBody) -> str:
        variables = body.chat_template_kwargs
        own = inspect.signature(self._templates.apply_chat_template).parameters
        for name in variables.keys() & own:  # One of them would replace the template itself.
            raise ApiError(400, f"`{name}` cannot be set", param="chat_template_kwargs")
        if not self._templates.chat_template:
            raise ApiError(400, "this model has no chat template. Use /v1/completions")
        try:
            text: str = self._templates.apply_chat_template(
                list(map(_turn, body.messages)),
                tools=body.tools or None,
                add_generation_prompt=True,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = f"the model's chat template refuses these messages: {error}"
            raise ApiError(400, reason, param="messages") from error
        return text

    def _spell(self, token: int) -> tuple[str, list[int]]:
        """Return a token's text and bytes. A partial character is as OpenAI's: `bytes:\\xf0`."""
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=False)
        # Some tokenizers drop the space that begins a text.
        text = decode([*self._lead, token])[len(decode(self._lead)) :]
        if BROKEN not in text or not (raw := _raw_bytes(self.tokenizer.id_to_token(token))):
            return text, list(text.encode())
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), raw


def _turn(message: Message) -> dict[str, Any]:
    content = message.content or ""
    optional = {
        "name": message.name,
        "tool_calls": list(map(_call, message.tool_calls or ())),
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content,
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
    } | {key: value for key, value in optional.items() if value}


def _call(call: FunctionItem) -> dict[str, Any]:
    """Give a call the form that templates expect, in which its arguments are an object."""
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(msgspec.DecodeError):  # A model can write invalid JSON, or be cut short.
            arguments = msgspec.json.decode(arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _raw_bytes(piece: str) -> list[int]:
    """Return the bytes of a byte-fallback or byte-level token; none for any other."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
        return [int(fallback[1], 16)]
    alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
    return [alphabet[letter] for letter in piece] if set(piece) <= alphabet.keys() else []


def _is_template_known(model: str, revision: str | None) -> bool:
    """Tell whether the cache has the chat template, or a record that the hub has none."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # The name is none that the hub allows.
        find = functools.partial(try_to_load_from_cache, model, revision=revision)
        settings = find("tokenizer_config.json")
        return find("chat_template.jinja") is not None or (
            isinstance(settings, str) and b'"chat_template"' in Path(settings).read_bytes()
        )
    return True


def _load(model: str, revision: str | None) -> Any:
    """Load the tokenizer. One that is on disk is used without asking the hub."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from transformers import AutoTokenizer

    cause = "it has no tokenizer.json"
    attempts = [True]
    if not Path(model).is_dir():  # The engine may have fetched the vocabulary alone.
        attempts = [True, False] if _is_template_known(model, revision) else [False]
    for is_local in attempts:
        try:
            loaded = AutoTokenizer.from_pretrained(
                model, revision=revision, local_files_only=is_local, trust_remote_code=False
            )
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            cause = str(error).strip().partition("\n")[0]
            continue
        # From a config.json alone, transformers makes a tokenizer of special tokens only.
        if loaded.is_fast and len(loaded) > len(loaded.all_special_ids) + 1:
            return loaded
    raise SetupError(f"cannot load the tokenizer of {model}: {cause}")
