"""Format a report as text, JSON, JUnit XML, GitHub annotations or CSV."""

import csv
import io
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from loadgen_harness.files import csv_cell
from submission_checker.accuracy import METRICS, parse_decimal
from submission_checker.files import is_folder
from submission_checker.findings import CheckFinding, Level, printable
from submission_checker.tree import CheckedResult, CheckReport

FORMAT = 1
_ANNOTATIONS = {Level.SUSPICIOUS: "warning", Level.NOT_CHECKED: "notice"}
COLUMNS = {
    "Organization": "{submitter.name}",
    "Availability": "{system[status]}",
    "Division": "{submitter.division}",
    "SystemType": "{system[system_type]}",
    "SystemName": "{system[system_name]}",
    "Platform": "{paths.system}",
    "Model": "{paths.benchmark}",
    "MlperfModel": "{result.benchmark}",
    "Scenario": "{paths.scenario}",
    "Result": "{result.score.value}",
    "Accuracy": "{accuracy}",
    "number_of_nodes": "{system[number_of_nodes]}",
    "host_processor_model_name": "{system[host_processor_model_name]}",
    "host_processors_per_node": "{system[host_processors_per_node]}",
    "host_processor_core_count": "{system[host_processor_core_count]}",
    "accelerator_model_name": "{system[accelerator_model_name]}",
    "accelerators_per_node": "{system[accelerators_per_node]}",
    "total_accelerators": "{accelerators}",
    "Location": "{location}",
    "framework": "{system[framework]}",
    "operating_system": "{system[operating_system]}",
    "notes": "{notes}",
    "compliance": "{submitter.division}",
    "errors": "0",
    "version": "{submitter.round.name}",
    "inferred": "{inferred:d}",
    "has_power": "{has_power}",
    "Units": "{result.score.units}",
    "weight_data_types": "{result.measurements[weight_data_types]}",
    "design_power_watts": "",
    "PrivateID": "",
}
"""The official table's columns, and the format of each cell."""


def as_text(report: CheckReport, strict: bool = False) -> str:
    blocks = [_describe(report, finding) for finding in report.findings]
    if report.results:
        blocks.append("\n".join(_result_line(report, result) for result in report.results))
    return "\n\n".join([*blocks, _verdict(report, strict)])


def as_json(report: CheckReport, strict: bool = False) -> str:
    document = {
        "format": FORMAT,
        "version": report.version,
        "strict": strict,
        "passed": report.passed(strict),
        "results": [_result_object(report, result) for result in report.results],
        "findings": [
            {
                "level": finding.level,
                "rule": finding.rule,
                "file": _place(report, finding.path),
                "found": finding.found,
                "expected": finding.expected,
                "remedy": finding.remedy,
            }
            for finding in report.findings
        ],
    }
    return json.dumps(document, indent=2) + "\n"


def as_junit(report: CheckReport, strict: bool = False) -> str:
    """Write a test case for each result, and one for the findings that belong to none."""
    suite = ElementTree.Element("testsuite", name=f"submission {report.version}")
    claimed = {finding for result in report.results for finding in result.findings}
    cases = [("layout", [f for f in report.findings if f not in claimed], True)]
    cases += [
        (_place(report, result.paths.folder), list(result.findings), result.benchmark is not None)
        for result in report.results
    ]
    for name, findings, was_checked in cases:
        case = ElementTree.SubElement(suite, "testcase", classname="check", name=printable(name))
        details = "\n\n".join(_describe(report, finding) for finding in findings)
        if failing := [finding.rule for finding in findings if finding.fails(strict)]:
            rules = ", ".join(dict.fromkeys(failing))
            ElementTree.SubElement(case, "failure", message=rules).text = details
        elif not was_checked:
            ElementTree.SubElement(case, "skipped", message=Level.NOT_CHECKED).text = details
        elif details:
            ElementTree.SubElement(case, "system-out").text = details
    for attribute, tag in (("tests", "."), ("failures", "failure"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=True) + "\n"


def as_annotations(report: CheckReport, strict: bool = False) -> str:
    """Write GitHub workflow commands, whose paths start at the top of the checkout."""
    top = os.environ.get("GITHUB_WORKSPACE") or os.curdir
    lines = []
    for finding in report.findings:
        kind = "error" if finding.fails(strict) else _ANNOTATIONS[finding.level]
        file = _escape(os.path.relpath(finding.path, top)).replace(":", "%3A").replace(",", "%2C")
        message = "%0A".join(_escape(f"{label}: {text}") for label, text in _parts(finding))
        lines.append(f"::{kind} file={file},title={finding.rule}::{message}\n")
    return "".join(lines)


def _describe(report: CheckReport, finding: CheckFinding) -> str:
    lines = [f"{finding.level} [{finding.rule}] {_place(report, finding.path)}"]
    lines += [f"  {label + ':':<9} {text}" for label, text in _parts(finding)]
    return "\n".join(map(printable, lines))


def _parts(finding: CheckFinding) -> list[tuple[str, str]]:
    parts = [("found", finding.found), ("expected", finding.expected), ("remedy", finding.remedy)]
    return [(label, text) for label, text in parts if text]


def _result_line(report: CheckReport, result: CheckedResult) -> str:
    line = f"{result.status:<11} {_place(report, result.paths.folder)}"
    if result.score and result.status != Level.ERROR:
        line += f"  {result.score.value:,.10g} {result.score.units}"
    return printable(line + ("" if result.is_official else "  (own rules, not MLPerf's)"))


def _result_object(report: CheckReport, result: CheckedResult) -> dict[str, Any]:
    paths, score = result.paths, result.score
    return {
        "folder": _place(report, paths.folder),
        "division": paths.submitter.division,
        "submitter": paths.submitter.name,
        "system": paths.system,
        "benchmark": result.benchmark or paths.benchmark,
        "scenario": paths.scenario,
        "own_rules": not result.is_official,
        "status": result.status,
        "result": score and score.value,
        "units": score and score.units,
        "accuracy": {metric: parse_decimal(value) for metric, value in result.accuracy.items()},
    }


def _verdict(report: CheckReport, strict: bool) -> str:
    levels = Counter(finding.level for finding in report.findings)
    checked = sum(result.benchmark is not None for result in report.results)
    errors, suspicious = levels[Level.ERROR], levels[Level.SUSPICIOUS]
    return (
        f"{'PASSED' if report.passed(strict) else 'FAILED'} under {report.version}: "
        f"{checked} of {_count(len(report.results), 'result')} checked, "
        f"{_count(errors, 'error')}, {suspicious} suspicious"
        + (" (--strict fails on those)" if suspicious and not errors else "")
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _place(report: CheckReport, path: Path) -> str:
    return path.relative_to(report.root).as_posix()


def _escape(text: str) -> str:
    return printable(text).replace("%", "%25")


def as_csv(report: CheckReport) -> str:
    """Write the official checker's table: a row for each result without errors."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(COLUMNS)
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for result in report.results:
        if result.score and result.status != Level.ERROR:
            values = _csv_values(result, result.score.logged_scenario)
            writer.writerow(csv_cell(cell.format_map(values)) for cell in COLUMNS.values())
    return text.getvalue()


def _csv_values(result: CheckedResult, logged_scenario: str) -> dict[str, object]:
    paths, system, submitter = result.paths, result.system, result.paths.submitter
    scores = (f"{METRICS.get(key, key)}: {value}" for key, value in result.accuracy.items())
    return {
        "result": result,
        "paths": paths,
        "system": system,
        "submitter": submitter,
        "accuracy": "  ".join(scores),
        "accelerators": int(system["number_of_nodes"]) * int(system["accelerators_per_node"]),
        "location": f"{submitter.root}{os.sep}{paths.performance.relative_to(submitter.root)}",
        "notes": ". ".join(str(note) for note in (system["hw_notes"], system["sw_notes"]) if note),
        # As in the official table, this marks Interactive too, which LoadGen logs as Server.
        "inferred": paths.scenario != logged_scenario,
        "has_power": is_folder(paths.power),
    }
