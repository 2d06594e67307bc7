"""Parse a server's Prometheus metrics, and derive statistics from their change over a run."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from backends.metering import ServerSpeculation

Counters = Mapping[str, float]

_SAMPLE = re.compile(r"^([\w:]+)(\{.*\})?[ \t]+(\S+)", re.MULTILINE)
_REPLICA = re.compile(r'\b(?:engine|dp_rank)="[^"]*"')
_POSITION = re.compile(r'\bposition="(\d+)"')


def parse_metrics(page: str) -> dict[str, list[float]]:
    """Return each metric's values over all labels. A draft position is a suffix: `name/0`."""
    values = defaultdict(list)
    for name, labels, value in _finite(_SAMPLE.finditer(page)):
        position = _POSITION.search(labels)
        values[f"{name}/{position[1]}" if position else name].append(value)
    return values


def keep_lines(page: str, prefix: str, *starts: str) -> str:
    """Keep the metrics whose names begin with these patterns. It takes one quick pass."""
    return "".join(re.findall(rf"\n{prefix}(?:{'|'.join(starts)}).*", f"\n{page}"))


def find_metric(page: str, name: str) -> list[tuple[str, float]]:
    """Return one metric's labels and values, without parsing the page's other lines."""
    starts = [0] if page.startswith(name) else []
    at = 0
    while at := page.find(f"\n{name}", at) + 1:
        starts.append(at)
    lines = filter(None, (_SAMPLE.match(page, start) for start in starts))
    return [(labels, value) for found, labels, value in _finite(lines) if found == name]


def read_counter(page: str, *names: str) -> float | None:
    """Sum, over its labels, the first of these counters that the page has."""
    found = next(filter(None, (find_metric(page, name) for name in names)), None)
    return sum(value for _, value in found) if found else None


def read_gauge(page: str, *names: str, mean: bool = False) -> float | None:
    """Sum or average, over data-parallel replicas, the first of these gauges that the page has.

    A replica's largest value counts: SGLang may repeat a gauge for each rank and priority.
    """
    replicas: dict[str | None, float] = {}
    for labels, value in next(filter(None, (find_metric(page, name) for name in names)), ()):
        replica = found[0] if (found := _REPLICA.search(labels)) else None
        replicas[replica] = max(value, replicas.get(replica, value))
    return sum(replicas.values()) / (len(replicas) if mean else 1) if replicas else None


def _finite(lines: Iterable[re.Match[str]]) -> Iterator[tuple[str, str, float]]:
    for line in lines:
        with suppress(ValueError):
            if math.isfinite(value := float(line[3])):
                yield line[1], line[2] or "", value


def by_position(deltas: Counters, name: str) -> list[int]:
    counts: list[int] = []
    while (key := f"{name}/{len(counts)}") in deltas:
        counts.append(round(deltas[key]))
    return counts


def counted_speculation(
    decode_tokens: float,
    decode_steps: float,
    drafted: Sequence[int] = (),
    accepted: Sequence[int] = (),
) -> ServerSpeculation | None:
    """Build the statistics, or None if a counter is missing or was reset during the run."""
    if not 0 < decode_steps <= decode_tokens or min([0, *drafted, *accepted]) < 0:
        return None
    return ServerSpeculation(
        tokens_per_step=decode_tokens / decode_steps,
        decode_steps=round(decode_steps),
        decode_tokens=round(decode_tokens),
        drafted=drafted,
        accepted=accepted,
    )
