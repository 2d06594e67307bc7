"""What passes between the server and the engine's process."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mtp_engine.types import Completion, EngineConfig, Logprobs, SamplingParams, Stats


class Ready(NamedTuple):
    config: EngineConfig
    context_length: int
    speculative_steps: int
    deviations: list[str]
    warnings: list[str]


class TextOptions(NamedTuple):
    stop: tuple[str, ...] = ()
    skip_special_tokens: bool = True
    continues_prompt: bool = False
    """Whether the text goes on from the prompt's, and so may begin with a space."""


class GenerationJob(NamedTuple):
    """One HTTP request: `n` choices for each prompt."""

    prompts: list[list[int]]
    n: int
    params: SamplingParams
    text: TextOptions
    interval: int
    """Between a choice's first token and its last, this many are gathered into a piece."""
    call_opening: str = ""
    """The start of a tool call, with which the prompt ends if `tool_choice` demands one."""

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n


@dataclass(slots=True)
class Piece:
    """Consecutive tokens of one choice."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    """With logprobs: where in the choice's text each token begins."""
    end: Completion | None = None

    def extend(self, later: "Piece") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.offsets += later.offsets
        self.end = later.end


class StepReport(NamedTuple):
    stats: Stats
    pieces: list[tuple[int, Piece | str]]
    """By a job's key: a piece of it, or why the engine refused it."""
