"""What passes between the scheduler, which plans steps, and the worker, which runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mtp_engine.sampling import Sampler
from mtp_engine.types import Floats, Logprobs


@dataclass(slots=True, eq=False, kw_only=True)
class Track:
    """A sequence as the worker knows it, from admission until it ends or is preempted.

    Only the worker changes it. With delayed sampling it is a step ahead of the scheduler's view.
    A worker that keeps these things on its device only reads the first `tokens` and `cached`.
    """

    seq_slot: int
    """An index below the batch size, which no other running sequence has."""
    tokens: list[int]
    prompt_length: int
    limit: int
    """The most that `tokens` may grow to."""
    sampler: Sampler
    wants_hidden: bool | Literal["last"]
    shares_pages: bool = False
    """Whether its whole pages enter the prefix cache, so that the head must fill them too."""
    cached: int = 0
    """Positions in the target's cache. Rolling back is just not advancing this."""
    head_cached: int = 0
    features: list[Floats] = field(default_factory=list)
    """The target's features from `head_cached` up to `cached`, which the head has yet to read."""


class Work(NamedTuple):
    """One sequence's part in a step."""

    request_id: int
    track: Track
    pages: tuple[int, ...]
    reads: int
    """Known tokens to read: a chunk of the prompt, or the one token that was sampled last."""
    drafts: int
    """The most tokens to draft, each of which has a cache slot."""
    samples: bool
    """Whether the reads reach the end of what is known."""
    least_cached: int
    most_cached: int
    """Bounds on the position of the first read. They differ while drafts are in flight."""


class StepOutput(NamedTuple):
    tokens: list[int]
    """Accepted drafts, then one token of the target's own. Stops are not yet applied."""
    drafted: int = 0
    """The length of the chain, or the depth of the tree."""
    hidden: Floats | None = None
    """Its last rows produced `tokens`."""
    logprobs: Sequence[Logprobs] = ()
    nodes: int = 0
    """The drafts on all branches."""


Launched = Callable[[], list[StepOutput]]
"""Waits for a step, and returns an outcome for each `Work`. Any thread may call it."""
Worker = Callable[[list[Work]], Launched]
"""Launches a step. Steps run in the order of their launch."""
