"""Walk a submission tree, and check all that is in it."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loadgen_harness.benchmarks import ROUNDS, Benchmark
from submission_checker.accuracy import check_accuracy
from submission_checker.case import Case, is_waived
from submission_checker.catalog import (
    allowed_scenarios,
    check_required,
    check_system_type,
    find_benchmark,
)
from submission_checker.client_result import check_client_result, is_from_client
from submission_checker.compliance import check_compliance
from submission_checker.descriptions import check_measurements, system_problems
from submission_checker.files import entries, is_file, is_folder, read_object, subfolders
from submission_checker.findings import CheckFinding, Findings, Level, Rule, quoted
from submission_checker.keys import lines_with_keys
from submission_checker.layout import DIVISIONS, ResultPaths, SubmitterPaths
from submission_checker.performance import PerformanceScore, check_performance

_REPOSITORY_FILE = re.compile(r"\.|README|LICEN[CS]E|CONTRIBUTING", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class CheckedResult:
    paths: ResultPaths
    findings: Sequence[CheckFinding]
    """The result's own findings, and those of its benchmark, system and submitter."""
    benchmark: str | None = None
    """The benchmark whose rules were applied. None if the result was not checked."""
    is_official: bool = True
    score: PerformanceScore | None = None
    accuracy: Mapping[str, str] = field(default_factory=dict)
    system: Mapping[str, Any] = field(default_factory=dict)
    measurements: Mapping[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> str:
        levels = {finding.level for finding in self.findings}
        if Level.ERROR in levels:
            return Level.ERROR
        if self.benchmark is None:
            return Level.NOT_CHECKED
        return Level.SUSPICIOUS if Level.SUSPICIOUS in levels else "ok"


@dataclass(frozen=True, slots=True)
class CheckReport:
    root: Path
    version: str
    results: list[CheckedResult] = field(default_factory=list)
    findings: list[CheckFinding] = field(default_factory=list)
    """Every finding in the tree, once each."""

    def passed(self, strict: bool = False) -> bool:
        return not any(finding.fails(strict) for finding in self.findings)


def check_tree(root: Path, version: str, *, ignore: Sequence[Path] = ()) -> CheckReport:
    """Check a submission. `ignore` lists files that may be in its root, such as our reports."""
    report, findings = CheckReport(root, version), Findings()
    for division in DIVISIONS:
        for name in subfolders(root / division, findings):
            _Submitter(SubmitterPaths(root, ROUNDS[version], division, name), report).check()
    if report.results:
        _check_root(root, ignore, findings)
        _check_tree_for_keys(root, findings)
    else:
        expected = "<closed|open>/<submitter>/results/<system>/<benchmark>/<scenario>"
        remedy = "Give --input the folder that holds closed/ or open/"
        findings.error(Rule.NO_RESULTS, root, "no results", expected, remedy)
    report.findings.extend(findings.items)
    return report


def _check_root(root: Path, ignore: Sequence[Path], findings: Findings) -> None:
    ignored = {path.absolute() for path in ignore}
    for path in entries(root, findings):
        known = path.name in DIVISIONS or _REPOSITORY_FILE.match(path.name)
        if not known and path.absolute() not in ignored:
            expected, remedy = f"only {', '.join(DIVISIONS)}", "Move it out of the tree"
            findings.suspicious(Rule.LAYOUT, path, "a stray entry in the root", expected, remedy)


def _check_tree_for_keys(root: Path, findings: Findings) -> None:
    """Search the divisions and the root's own files, but not a folder such as .git."""
    paths = entries(root, Findings())
    for division in DIVISIONS:
        paths += (Path(top, name) for top, _, names in os.walk(root / division) for name in names)
    check_for_keys(paths, findings)


def check_for_keys(paths: Sequence[Path], findings: Findings) -> None:
    for path in sorted(filter(is_file, paths)):
        with suppress(OSError):  # The other checks report a file that they cannot read.
            if lines := list(dict.fromkeys(lines_with_keys(path))):
                more = f" and {len(lines) - 1:,} more" if lines[1:] else ""
                found = f"what looks like a key or a password, on line {lines[0]}{more}"
                remedy = "Remove it. If the file was shared or committed, revoke the key"
                findings.suspicious(Rule.SECRET, path, found, "none in a public tree", remedy)


@dataclass(frozen=True, slots=True)
class _Submitter:
    paths: SubmitterPaths
    report: CheckReport

    def check(self) -> None:
        paths, findings = self.paths, Findings(in_tree=self.report.findings)
        self._check_folders(findings)
        mapping = None
        if paths.division == "open" and is_file(paths.model_mapping):
            mapping = read_object(paths.model_mapping, findings, "Restore it")
        for system in subfolders(paths.results, findings):
            self._check_system(system, mapping or {}, findings.below())
        for path in entries(paths.systems, findings):
            if path.suffix == ".json" and not is_folder(paths.results / path.stem):
                expected, remedy = f"results/{path.stem}", "Add its results, or remove the file"
                findings.suspicious(Rule.LAYOUT, path, "a system without results", expected, remedy)

    def _check_folders(self, findings: Findings) -> None:
        paths = self.paths
        for folder, content, is_required in (
            (paths.results, "the results", True),
            (paths.source, "the code that made the results", True),
            (paths.documentation, "documentation, such as calibration.md", False),
        ):
            remedy = f"Put {content} in it"
            if not is_folder(folder):
                add = findings.error if is_required else findings.suspicious
                add(Rule.LAYOUT, folder, "no such folder", f"one in {paths.round.name}", remedy)
            elif not any(files for _, _, files in os.walk(folder)):
                findings.suspicious(Rule.LAYOUT, folder, "an empty folder", content, remedy)

    def _check_system(self, name: str, mapping: Mapping[str, Any], findings: Findings) -> None:
        paths, path = self.paths, self.paths.system_json(name)
        system = read_object(path, findings, f"Describe the system of results/{name} in it")
        if system is not None:
            for key, found, expected in system_problems(system, paths.division, paths.name):
                findings.error(Rule.SYSTEM, path, found, expected, f"Set {key}")
        for benchmark in _parts(paths.results / name, "benchmark", findings):
            self._check_benchmark(name, system or {}, benchmark, mapping, findings.below())

    def _check_benchmark(
        self,
        system_name: str,
        system: Mapping[str, Any],
        name: str,
        mapping: Mapping[str, Any],
        findings: Findings,
    ) -> None:
        paths, folder = self.paths, self.paths.results / system_name / name
        present = _parts(folder, "scenario", findings)
        benchmark = find_benchmark(paths, system_name, name, mapping, findings)
        if benchmark and not is_waived(benchmark, paths.division):
            check_required(benchmark, folder, present, findings)
            check_system_type(benchmark, folder, system, findings)
        for scenario in present:
            where, own = ResultPaths(paths, system_name, name, scenario), findings.below()
            result = _check_result(where, benchmark, system, own) if benchmark else None
            self.report.results.append(result or CheckedResult(where, own.items))


def _parts(folder: Path, kind: str, findings: Findings) -> list[str]:
    if not (names := subfolders(folder, findings)):
        expected, remedy = f"a folder for each {kind}", "Add the results, or remove it"
        findings.suspicious(Rule.LAYOUT, folder, "no results", expected, remedy)
    return names


def _check_result(
    paths: ResultPaths, benchmark: Benchmark, system: Mapping[str, Any], findings: Findings
) -> CheckedResult | None:
    """Check one result. If our rules do not apply to it, add a finding and return None."""
    division = paths.submitter.division
    if paths.scenario.lower() == "multistream" and is_waived(benchmark, division):
        findings.not_checked(Rule.SCENARIO, paths.folder, "a MultiStream result")
        return None
    allowed = allowed_scenarios(benchmark, division)
    # Some submitters name the folder in lower case.
    scenario = next((name for name in allowed if paths.scenario in (name, name.lower())), None)
    if scenario is None:
        found, expected = quoted(paths.scenario), " or ".join(allowed)
        findings.error(Rule.SCENARIO, paths.folder, found, expected, "Rename or remove it")
        return None
    case = Case(paths, benchmark.for_scenario(scenario), scenario, system, findings)
    if is_from_client(paths.folder):
        score, accuracy = check_client_result(case)
        measurements = check_measurements(case, has_user_conf=False)
    else:
        score, accuracy = check_performance(case), check_accuracy(case)
        measurements = check_measurements(case)
        check_compliance(case)
    if is_folder(paths.power):
        findings.not_checked(Rule.POWER, paths.power, "power logs")
    return CheckedResult(
        paths,
        findings.items,
        benchmark=benchmark.name,
        is_official=benchmark.official,
        score=score,
        accuracy=accuracy,
        system=system,
        measurements=measurements,
    )
