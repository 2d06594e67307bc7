"""What the driver and the worker on a host send each other."""

from dataclasses import dataclass, field

from backends import BackendInfo, DraftCounts
from backends.metering import BackendStats
from dataset import Tokenizer
from harness.config.bench import BenchPlan
from harness.load.conversations import NewBlocks, RunLength, Shard, SourceState
from harness.load.traffic import Traffic
from loadgen_harness.findings import Finding
from loadgen_harness.spec import BenchSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class HostSetup:
    """All that a host needs to make the driver's requests. It opens none of the user's files."""

    plan: BenchPlan
    info: BackendInfo
    tokenizer: "Tokenizer | None"
    traffic: Traffic | None
    """The tokenized samples of a file. A host makes any other traffic from the plan."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Assignment:
    """A host's part of one run."""

    spec: BenchSpec
    length: RunLength
    prefix_cache: bool
    shard: Shard
    run_id: str
    host_name: str


@dataclass(frozen=True, slots=True, kw_only=True)
class HostReport:
    """What a host knows once its part has ended."""

    error: str | None = None
    stats: BackendStats = field(default_factory=BackendStats)
    """Its `workers` fields count the host's own process too."""
    warnings: list[Finding] = field(default_factory=list)
    cut_short: list[str] = field(default_factory=list)
    held_back: bool = False
    counts_cache_hits: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class HostUpdate:
    """A host's counts so far, and what is new since its last update."""

    state: SourceState
    issued: int
    tokens: int
    lines: list[str]
    """Lines of requests.jsonl. The host encodes them, which would cost the driver most."""
    responses: list[str]
    """Lines of an agentic replay's responses file."""
    new_blocks: list[NewBlocks]
    drafts: list[tuple[DraftCounts, int]]
    report: HostReport | None
    """In the last update."""
