"""The workloads of `bench`: synthetic prompts, conversations and timed traces."""

from dataset.workloads.source import read_agentic, read_workload
from dataset.workloads.types import Conversations, LiveReply, Turn, TurnPrompt, WorkloadSource

__all__ = [
    "Conversations",
    "LiveReply",
    "Turn",
    "TurnPrompt",
    "WorkloadSource",
    "read_agentic",
    "read_workload",
]
