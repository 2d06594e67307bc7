"""Learn from a server's refusal which request field it does not take, and do without it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from loadgen_harness.backend import Request, RequestError
from loadgen_harness.findings import Finding

UNSALTED = (
    "prompts can hit what an earlier pass or run left in the prefix cache, and the "
    "hit rate can exceed the ideal one"
)
"""What it means for a run that measures the prefix cache, if the server takes no `cache_salt`."""
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "temperature": (),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "ignore_eos": (False,),
    "min_tokens": (0, 1),  # We ask for 1 only for LoadGen's sake.
}
"""The fields that define the work, each with the values that may be left out without harm."""
_SIDE_EFFECTS = {
    "min_tokens": "a reply can end at its first token, which leaves LoadGen no TPOT to time",
    "seed": "sampled replies differ from run to run",
    "cache_salt": "a prompt can be served from another's cached prefix unless that cache is off "
    "(in TensorRT-LLM, kv_cache_config.enable_block_reuse: false)",
}
_REPORTING = (
    "stream_options",
    "return_token_ids",
    "return_spec_tokens_details",
    "detokenize",
    "skip_special_tokens",
)
_OPTIONAL = {*_NEUTRAL, *_SIDE_EFFECTS, *_REPORTING}
_ECHOED_BODY = re.compile(r"""input\\?['"]: ?\{.*""", re.DOTALL)
"""Pydantic may repeat the whole request, which names every field."""
_TOO_LONG = re.compile("context length|too large")


@dataclass(frozen=True, slots=True, kw_only=True)
class RefusedField:
    name: str
    route: str
    value: object
    """What the refused request held."""
    sent_as: str | None = None
    """The name that replaces it. With None, the field is left out."""

    @property
    def changes_work(self) -> bool:
        return self.name in _NEUTRAL and self.value not in _NEUTRAL[self.name]

    @property
    def side_effect(self) -> str | None:
        return None if self.changes_work or self.value == 0 else _SIDE_EFFECTS.get(self.name)

    def finding(self) -> Finding:
        return Finding("prefix_cache" if self.name == "cache_salt" else "refused_field", str(self))

    def __str__(self) -> str:
        refused = f"the server refuses {self.name}"
        if self.changes_work:
            return f"{refused} {self.value}, so its own default applies"
        if self.sent_as:
            return f"{refused}, so it is sent as {self.sent_as}"
        return f"{refused} at {self.route}, so {self.side_effect or 'it is left out'}"


class _RefusedSharedSalt(RefusedField):
    """A refused `cache_salt`, in a run that measures the prefix cache."""

    @property
    def side_effect(self) -> str:
        return UNSALTED

    def finding(self) -> Finding:
        return Finding("refused_field", str(self))


@runtime_checkable
class Adaptive(Protocol):
    async def adapt(self, request: Request, error: RequestError) -> RefusedField | None:
        """Stop sending the field that made a warm-up request fail. None if no field did."""


class FieldFilter:
    def __init__(self, extra_body: Mapping[str, object], *, prefix_cache: bool = False) -> None:
        """The fields of `extra_body` are the user's own, and are never given up."""
        self._extra_body, self._prefix_cache = extra_body, prefix_cache
        self._refused: list[RefusedField] = []

    def apply(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        """Remove or rename, in place, the fields that this route has refused."""
        for field in self._refused:
            outer, _, name = field.name.rpartition(".")
            holder = body.get(outer, {}) if outer else body
            if field.route == route and name in holder:
                value = holder.pop(name)
                if field.sent_as:
                    holder[field.sent_as] = value
        return body

    def learn(self, route: str, body: Mapping[str, Any], refusal: str) -> RefusedField | None:
        """Give up the first field of `body` that `refusal` names, if it can be done without."""
        words = re.findall(r"\w+", _ECHOED_BODY.sub("", refusal.replace("\\n", " ")))
        # TensorRT-LLM's message has its internal name.
        words = ["min_tokens" if word == "min_length" else word for word in words]
        field = self._stream_option(route, body, words)
        known = {*_OPTIONAL, "max_tokens", *(["stream"] if "file" in body else [])} & body.keys()
        name = next((word for word in words if word in known or word in self._extra_body), None)
        if field is None and name and name not in self._extra_body:
            if name == "cache_salt" and self._prefix_cache:
                field = _RefusedSharedSalt(name=name, route=route, value=body[name])
            elif name != "max_tokens":
                field = RefusedField(name=name, route=route, value=body[name])
            elif "messages" in body and not _TOO_LONG.search(refusal):
                renamed = "max_completion_tokens"
                field = RefusedField(name=name, route=route, value=body[name], sent_as=renamed)
        if field:
            self._refused.append(field)
        return field

    def _stream_option(
        self, route: str, body: Mapping[str, Any], words: list[str]
    ) -> RefusedField | None:
        """Find a non-standard stream option, which can go while the usage stays."""
        users = self._extra_body.get("stream_options")
        kept = {"include_usage", *(users if isinstance(users, dict) else ())}
        for name, value in body.get("stream_options", {}).items():
            if name in words and name not in kept:
                return RefusedField(name=f"stream_options.{name}", route=route, value=value)
        return None
