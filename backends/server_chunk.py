"""What the HTTP client tells the harness beyond the public `Chunk`."""

from collections.abc import Sequence
from dataclasses import dataclass

from loadgen_harness.backend import Chunk


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerChunk(Chunk):
    """Its `arrivals` count only ids. These fields give the counts of a server that sends none."""

    lengths: Sequence[int] = ()
    """For each arrival: the characters of its text and reasoning."""
    running_counts: Sequence[int] = ()
    """For each arrival: the output tokens so far by the latest usage, or 0 if there was none."""
