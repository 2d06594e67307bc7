"""What the workload's flags mean for every kind of workload."""

from collections.abc import Sequence

from dataset.types import DatasetError
from dataset.workloads.tokens import Lengths
from loadgen_harness.console import counted
from loadgen_harness.findings import Finding
from loadgen_harness.spec import WorkloadSpec


def refuse_flags(spec: WorkloadSpec, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(spec, name) is not None:
            raise DatasetError(f"--{name.replace('_', '-')} {reason}; leave it out")


def refuse_turn_flags(spec: WorkloadSpec) -> None:
    refuse_flags(spec, ("history", "think_time"), "needs conversations of several turns")


def output_lengths(spec: WorkloadSpec) -> Lengths | None:
    return None if spec.output_len is None else Lengths.parse(spec.output_len, "--output-len")


def chosen(spec: WorkloadSpec, count: int, place: object) -> slice:
    """Apply --skip-samples and --samples to `count` conversations."""
    if spec.skip_samples >= count:
        raise DatasetError(
            f"{place}: has {counted(count, 'conversation')}, so --skip-samples "
            f"{spec.skip_samples} leaves none; lower it"
        )
    return slice(spec.skip_samples, min(spec.skip_samples + (spec.samples or count), count))


def overlong_finding(spec: WorkloadSpec, count: int, total: int, place: str) -> Finding:
    what = f"{count:,} of {total:,} requests for being over the length budget, first at {place}"
    if spec.overlong == "skip":
        return Finding("skipped_rows", f"skipped {what}")
    return Finding("prompt_length", f"truncated {what}")


def size_summary(conversations: int, requests: int) -> str:
    within = f" in {counted(conversations, 'conversation')}" if conversations < requests else ""
    return counted(requests, "request") + within


def span(least: int, most: int) -> str:
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"
