"""Judge an agentic replay: its inline accuracy, and how it departs from its benchmark."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs

from accuracy.aggregate import ScoreBounds
from accuracy.scorer import ReplyMessage
from accuracy.tasks.agentic import METRIC, inline_accuracy
from harness.config.bench import BenchPlan
from harness.config.deviations import targets_apply
from harness.load.agentic import AgenticTraffic
from harness.load.conversations import ConversationSource
from loadgen_harness.findings import Finding
from loadgen_harness.folder import RESPONSES
from loadgen_harness.result import RunResult
from loadgen_harness.stored import read_lines

_OF_LOADGEN = ("round", "scenario", "load", "prefix_cache", "speculation")


@dataclass(frozen=True, slots=True)
class _Response:
    conversation_id: str
    response: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    reference: dict[str, Any]


def judge_replay(
    result: RunResult,
    bench: BenchPlan,
    source: ConversationSource,
    folder: Path,
    deviations: Sequence[Finding],
) -> RunResult:
    """Score every turn of a finished replay, whether or not it was due in the window.

    `deviations` are those that `run` would list.
    """
    traffic, benchmark = source.traffic, bench.run.benchmark
    assert isinstance(traffic, AgenticTraffic)
    metrics = {}
    score = inline_accuracy(
        (r.conversation_id, r.reference, ReplyMessage(r.response, r.reasoning, r.tool_calls))
        for r in read_lines(folder / RESPONSES, _Response)
    )
    if score is not None:
        metrics[METRIC] = score
    if completed := result.request_counts.completed:
        metrics["tokens_per_sample"] = round(result.tokens.output / completed, 1)
    of_the_work = list(_of_the_work(bench, source, traffic))
    bounds = ScoreBounds()
    # A benchmark with other data for accuracy has its targets for that.
    if targets_apply(bench.run, None) and not (of_the_work or benchmark.accuracy.dataset):
        bounds = ScoreBounds(benchmark.accuracy_targets, benchmark.accuracy_ceilings)
    missed = [Finding("accuracy_target", text) for text in bounds.missed(metrics).values()]
    held_to = {"accuracy_targets": bounds.targets, "accuracy_ceilings": bounds.ceilings}
    shared = [each for each in deviations if each.code not in _OF_LOADGEN]
    return structs.replace(
        result,
        status="invalid" if missed and result.status == "valid" else result.status,
        reasons=[*result.reasons, *missed],
        deviations=[*shared, *of_the_work, *_of_the_load(bench, traffic)],
        warnings=[each for each in result.warnings if each not in shared],
        accuracy=metrics,
        settings=result.settings | held_to,
    )


def _of_the_work(
    bench: BenchPlan, source: ConversationSource, traffic: AgenticTraffic
) -> Iterator[Finding]:
    if bench.spec.turns:
        yield Finding("data", f"--turns ends each conversation after request {bench.spec.turns}")
    if traffic.conversations.is_cut:
        yield Finding("overlong", "conversations were ended before their overlong turns")
    if source.is_out_of_time or source.conversations % traffic.conversations.count:
        yield Finding("load", "the run is not a whole number of passes over the conversations")


def _of_the_load(bench: BenchPlan, traffic: AgenticTraffic) -> Iterator[Finding]:
    spec = bench.spec
    if not spec.users:
        yield Finding("load", "conversations start at a rate, not at a fixed concurrency")
    if spec.think_time is not None:
        yield Finding("load", f"every delay is {spec.think_time:g} s, not the benchmark's")
    if traffic.prompt_form != "messages":
        yield Finding(
            "chat_template",
            "no server's chat API was used, so only tool calls in Qwen's or Llama's form are read",
        )
