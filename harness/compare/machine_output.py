"""Write a comparison for programs: as JSON, and its gate as JUnit XML."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.compare.comparison import Comparison
from harness.compare.gate import Gate
from harness.compare.pages import warnings
from harness.compare.ratios import MetricRatio
from loadgen_harness.result import FORMAT
from submission_checker.findings import printable


def as_json(comparisons: Sequence[Comparison], gate: Gate | None) -> str:
    value = {
        "format": FORMAT,
        "baseline": comparisons[0].base.name,
        "threshold_percent": gate and gate.percent,
        "regression": gate and bool(gate.messages("failed")),
        "checks": [asdict(check) for check in gate.checks] if gate else [],
        "warnings": warnings(comparisons),
        "comparisons": [
            {
                "run": each.side.name,
                "concurrency": each.side.level,
                "metrics": [_metric(metric) for metric in (*each.speed, *each.accuracy)],
                "answers_compared": each.changes and each.changes.compared,
                "answers_changed": each.changes and len(each.changes.changed),
            }
            for each in comparisons
        ],
    }
    return json.dumps(value, indent=2, allow_nan=False)


def _metric(metric: MetricRatio) -> dict[str, object]:
    return {
        "name": metric.name,
        "baseline": metric.base,
        "value": metric.value,
        "ratio": metric.ratio,
        "interval": metric.interval,
        "verdict": metric.verdict,
        "reason": metric.verdict and (metric.why_unclear or metric.evidence or None),
    }


def as_junit(gate: Gate) -> str:
    """Make a test case of each check. A loss that is not proven counts as skipped."""
    suite = Element(
        "testsuite",
        name="loadgen-harness compare",
        tests=str(len(gate.checks)),
        failures=str(len(gate.messages("failed"))),
        skipped=str(len(gate.messages("unproven"))),
    )
    for check in gate.checks:
        case = SubElement(
            suite, "testcase", classname=printable(check.run), name=printable(check.name)
        )
        if check.outcome != "passed":
            tag = "failure" if check.outcome == "failed" else "skipped"
            SubElement(case, tag, message=printable(check.message)).text = printable(check.message)
    root = Element("testsuites")
    root.append(suite)
    indent(root)
    return tostring(root, encoding="unicode")
