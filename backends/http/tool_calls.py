"""Join the streamed fragments of a reply's tool calls."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class _Call:
    id: str | None = None
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class ToolCallJoiner:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self.spans: list[tuple[int, int]] = []
        """The start and the end of each run of fragments in the reply's text."""

    def add(self, index: int | None, id: str | None, name: str, arguments: str, at: int) -> str:
        """Add a fragment, and return the text that stands for it from character `at` on."""
        call = self._by_index.get(index)
        # Some servers number no call, or give every call the same index.
        if call is None or (name and call.name and (id != call.id if id else index is None)):
            call = self._by_index[index] = _Call()
            self._calls.append(call)
        # The first fragment is a token even if it holds only the call's id.
        text = (name if name != call.name else "") + arguments or ("" if self.spans else " ")
        call.id, call.name = call.id or id, name or call.name
        call.arguments.append(arguments)
        start = self.spans.pop()[0] if self.spans and self.spans[-1][1] == at else at
        self.spans.append((start, at + len(text)))
        return text

    def joined(self) -> list[dict[str, Any]]:
        """Return the calls in OpenAI's form."""
        return [
            ({"id": call.id} if call.id else {})
            | {"type": "function", "function": {"name": call.name, "arguments": arguments}}
            for call in self._calls
            if (arguments := "".join(call.arguments)) or call.name
        ]
