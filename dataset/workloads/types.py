"""What a load source needs of a workload: when each turn may be sent, and its prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dataset.tokenize.budget import LengthBudget
from dataset.tokenize.tokenizer import Tokenizer
from dataset.types import Message
from loadgen_harness.findings import Finding


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """When one request of a conversation may be sent."""

    after: tuple[int, ...] = ()
    """The earlier turns whose replies it waits for. Sub-agents make this more than a chain."""
    think_s: float = 0.0
    """The pause after the last of those replies, or after the conversation's start."""
    at_s: float | None = None
    """Its timestamp in a trace, in seconds after the trace's first request."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnPrompt:
    """What one turn sends."""

    input_ids: Sequence[int]
    """The whole history, templated. Empty if there is no tokenizer."""
    messages: list[Message] | None
    """The same as a conversation. None unless the workload was opened `with_messages`."""
    max_new_tokens: int
    ignore_eos: bool = False
    tools: list[dict[str, Any]] | None = None
    blocks: Sequence[tuple[int, int]] = ()
    """The prompt in blocks: a hash of all its tokens up to each block's end, and their number."""
    reused_tokens: int = 0
    """In a live history, the leading tokens that an earlier turn's prompt and reply left in the
    cache. The ideal cache holds these, or those that `blocks` give, whichever are more."""


@dataclass(frozen=True, slots=True, kw_only=True)
class LiveReply:
    """The backend's reply to a turn, for a live history."""

    text: str
    token_ids: Sequence[int]


class Conversations(Protocol):
    """A workload that is tokenized for one backend. A single prompt is a conversation of one turn.

    Conversations are numbered from 0, in the order of their first requests.
    """

    @property
    def count(self) -> int | None:
        """None if there is no end to them."""

    @property
    def is_live(self) -> bool:
        """Whether a turn's prompt holds the backend's replies, so that it cannot be made ahead."""

    @property
    def findings(self) -> Sequence[Finding]:
        """The warnings that needed the tokenizer or the budget."""

    @property
    def summary(self) -> str:
        """A line for the terminal."""

    def turns(self, conversation: int) -> Sequence[Turn]: ...

    def prompt(self, conversation: int, turn: int, replies: Mapping[int, LiveReply]) -> TurnPrompt:
        """Make a turn's prompt. `replies` has those to the earlier turns, if `is_live`.

        Raise `DatasetError` if a live history has outgrown the length budget.
        """


class WorkloadSource(Protocol):
    """A workload that has been read and validated, and not yet tokenized."""

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> str:
        """Such as "synthetic", "prompts", "conversations" or "Mooncake trace"."""

    @property
    def is_timed(self) -> bool:
        """Whether each conversation's first turn has an `at_s`."""

    @property
    def has_media(self) -> bool:
        """Whether its prompts have images or audio."""

    @property
    def notes(self) -> Sequence[str]: ...

    @property
    def findings(self) -> Sequence[Finding]: ...

    @property
    def settings(self) -> dict[str, Any]:
        """All that defines the workload, as JSON values."""

    def open(
        self, tokenizer: "Tokenizer | None", budget: LengthBudget, *, with_messages: bool
    ) -> Conversations:
        """Check the length budget, whose output length is for turns without their own."""
