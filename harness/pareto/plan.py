"""Choose a curve's points, and say how long they take."""

import math
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path

import msgspec

from harness.report.curve_page import REGIONS
from harness.report.page import ReportPage, Table
from harness.report.text import as_terminal
from loadgen_harness.benchmarks.endpoints import ENDPOINTS, EndpointsRules
from loadgen_harness.curve import Offline
from loadgen_harness.errors import SetupError
from loadgen_harness.files import read_toml
from loadgen_harness.spec import ParetoSpec

_ROOM_FOR_A_SLOW_START = 1.25
_LARGEST_SETTING = 1_000_000


@dataclass(frozen=True, slots=True, kw_only=True)
class PlannedPoint:
    concurrency: int
    region: str
    offline: Offline = "none"
    has_accuracy: bool
    min_duration_s: float
    """What the rules ask of its window."""
    run_s: float

    @property
    def folder(self) -> str:
        return f"r{self.concurrency}"

    @property
    def needed_s(self) -> float:
        """A run of the reference client that is shorter than this is made again."""
        return min(self.run_s, self.min_duration_s)


@dataclass(frozen=True, slots=True, kw_only=True)
class CurvePlan:
    spec: ParetoSpec
    rules: EndpointsRules
    is_agentic: bool
    points: list[PlannedPoint]

    @property
    def min_window_s(self) -> float | None:
        """The shortest steady window by the rules, or None if --duration has replaced them."""
        return None if self.spec.duration else self.rules.window_s

    def __str__(self) -> str:
        rows = [
            (
                f"{each.concurrency:,}",
                REGIONS[each.region] + ", elected as Offline" * (each.offline == "elected"),
                f"{each.run_s:,g} s",
                " and ".join(["inline"] * self.is_agentic + ["a run"] * each.has_accuracy),
            )
            for each in self.points
        ]
        hours = sum(each.run_s + self.spec.ramp + self.spec.warmup for each in self.points) / 3600
        rest = "Accuracy runs, finishing a pass over the data, and any repeats come on top."
        least = f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
        table = Table(("Concurrency", "Region", "Runs for", "Accuracy"), rows, numeric=False)
        title = "Reference client" if self.spec.client else "Rehearsal"
        subtitle = f"{len(rows)} points by the rules of Endpoints {self.rules.version}"
        opening = (table, f"At least {least}. {rest}")
        return as_terminal(ReportPage(title=title, subtitle=subtitle, opening=opening))


def read_rules(path: Path | None) -> EndpointsRules:
    if path is None:
        return ENDPOINTS
    given, known = read_toml(path), asdict(ENDPOINTS)
    if unknown := sorted(given.keys() - known.keys()):
        raise SetupError(f"{path}: has the key `{unknown[0]}`. The keys are {', '.join(known)}.")
    try:
        rules = msgspec.convert(known | given, EndpointsRules)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path}: {error}. Fix the file.") from error
    if rules.seeds.keys() != known["seeds"].keys() or not all(
        map(str.isdecimal, rules.seeds.values())
    ):
        raise SetupError(f"{path}: [seeds] needs {', '.join(known['seeds'])}, as digits in quotes.")
    for key, value in asdict(rules).items():
        least = 1 if key == "margin" else 0.001
        if isinstance(value, int | float) and not least <= value <= _LARGEST_SETTING:
            raise SetupError(f"{path}: {key} cannot be {value}. Fix the file.")
    if rules.format != ENDPOINTS.format:
        raise SetupError(f"{path}: has format {rules.format}. It needs a later loadgen-harness.")
    return rules


def plan_curve(
    spec: ParetoSpec, samples: int | None, *, is_agentic: bool, has_accuracy: bool
) -> CurvePlan:
    """Put a point at the top of each region, and the others in the widest gaps between those."""
    rules, lowest, highest = read_rules(spec.rules), spec.min_concurrency, spec.max_concurrency
    if not lowest <= rules.ultra_low_end < highest:
        raise SetupError(
            f"a curve starts at concurrency {rules.ultra_low_end} or less and ends above it, not "
            f"at {lowest} and {highest}. Change --min-concurrency or --max-concurrency."
        )
    regions = rules.regions(lowest, highest)
    allowed = range(lowest, regions["margin"].stop)
    if not all(regions.values()) or highest - lowest + 1 < rules.fewest_points:
        raise SetupError(
            f"{lowest} to {highest} has no room for {rules.fewest_points} points. "
            "Lower --min-concurrency, or raise --max-concurrency."
        )
    if outside := [each for each in spec.concurrency if each not in allowed]:
        raise SetupError(
            f"--concurrency {outside[0]} is outside the curve, which allows {lowest} to "
            f"{allowed[-1]}. Change --min-concurrency or --max-concurrency."
        )
    tops = {span[-1] for name, span in regions.items() if name != "margin"}
    levels = sorted(tops | set(spec.concurrency))
    while len(levels) < min(rules.fewest_points, rules.most_points + 1):
        gaps = (pair for pair in pairwise(levels) if pair[1] - pair[0] > 1)
        low, high = max(gaps, key=lambda pair: pair[1] / pair[0])
        levels = sorted([*levels, max(round(math.sqrt(low * high)), low + 1)])

    def point(level: int, region: str, offline: Offline = "none") -> PlannedPoint:
        least_s = rules.min_duration_s(level, is_agentic=is_agentic)
        return PlannedPoint(
            concurrency=level,
            region=region,
            offline=offline,
            has_accuracy=has_accuracy and (level in tops or offline != "none"),
            min_duration_s=least_s,
            run_s=spec.duration or least_s * _ROOM_FOR_A_SLOW_START,
        )

    points = [
        point(each, name) for name, span in regions.items() for each in levels if each in span
    ]
    has_room = (samples or 0) > levels[-1]
    if is_agentic:
        if spec.offline:
            raise SetupError("an agentic curve has no Offline point. Leave out --offline.")
    elif spec.offline == "dedicated" and not has_room:
        raise SetupError(
            "a dedicated Offline run sends the whole data set at once, so it needs one known to "
            f"have over {levels[-1]:,} samples. Give --offline elected."
        )
    elif samples and has_room and spec.offline != "elected":
        points.append(point(samples, "offline", "dedicated"))
    else:
        points = [replace(p, offline="elected") if p.concurrency == highest else p for p in points]
    if len(points) > rules.most_points:
        raise SetupError(
            f"a curve has at most {rules.most_points} points, and this one would have "
            f"{len(points)}. Give fewer in --concurrency."
        )
    return CurvePlan(spec=spec, rules=rules, is_agentic=is_agentic, points=points)
