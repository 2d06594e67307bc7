"""Send an agentic replay, and keep its replies for scoring."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from dataset.workloads.agentic import AgenticConversations
from dataset.workloads.types import LiveReply, TurnPrompt
from harness.load.reply import StreamState
from harness.load.sut import Sut
from harness.load.traffic import ConversationTraffic
from loadgen_harness.result import RequestRecord
from mtp_engine.server.tool_calls import CallParser


class AgenticTraffic(ConversationTraffic):
    conversations: AgenticConversations

    def prompt(self, row: int, turn: int, replies: Mapping[int, LiveReply], lap: int) -> TurnPrompt:
        return self.conversations.prompt(row, turn, replies, lap)


class AgenticSut(Sut):
    """Also keeps each reply beside its recorded turn, in the form of `score --responses`."""

    def __init__(
        self,
        traffic: AgenticTraffic,
        keep: Callable[[str], object],
        *arguments: Any,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self._traffic, self._keep = traffic, keep

    def _store(self, record: RequestRecord, reply: StreamState) -> None:
        super()._store(record, reply)
        recording = self._traffic.conversations.recordings[record.sample]
        turn = recording.turns[record.turn or 0]
        content = {} if reply.error else self._content(reply)
        text, calls = str(content.get("text", "")), content.get("tool_calls")
        if turn.row.tools and self._traffic.prompt_form != "messages":
            text, calls = _parse_calls(text, turn.row.tools)
        row = {
            "task": "agentic",
            "conversation_id": recording.id,
            "conversation": record.conversation,
            "turn": record.turn,
            "response": text,
            "reasoning": content.get("reasoning", ""),
            "tool_calls": calls or [],
            "reference": turn.reference or {},
        }
        self._keep(json.dumps(row, default=str) + "\n")


def _parse_calls(text: str, tools: list[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """Split a reply that no server has parsed into its text and its calls, as `serve` would."""
    functions = [each for tool in tools if isinstance(each := tool.get("function"), dict)]
    schemas = {str(each.get("name")): each.get("parameters") for each in functions}
    return CallParser(schemas, "", parallel=True).feed(text, is_last=True)
