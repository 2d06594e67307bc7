"""Check an MLPerf Endpoints bundle: by MLCommons' checker, and against the client's events."""

import json
import math
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any

from loadgen_harness.benchmarks import LATEST_ROUND, ROUNDS
from loadgen_harness.benchmarks.endpoints import ENDPOINTS
from loadgen_harness.client_events import (
    EVENTS,
    SUMMARY,
    TOKEN_COUNTS,
    nested,
    read_client_requests,
    read_json_object,
    read_yaml_object,
)
from loadgen_harness.errors import FileError, SetupError
from loadgen_harness.steady import find_steady_state
from submission_checker.files import is_file
from submission_checker.findings import Findings, Level, Rule, quoted
from submission_checker.layout import ResultPaths, SubmitterPaths
from submission_checker.tree import CheckedResult, CheckReport, check_for_keys

OFFICIAL = "endpoints-submission-cli"
_POINTS = "results/*/*/r*/point.yaml"
_LEVELS = {"error": Level.ERROR, "warning": Level.SUSPICIOUS}
_TIMEOUT_S = 600
_RECOMPUTE = "Compute the window from this run's events, as `pareto --client` does"


def find_bundles(root: Path) -> list[Path]:
    """Find the bundles in a folder that is one, an organization's, or up to two levels above."""
    points = (path for depth in range(4) for path in root.glob("*/" * depth + _POINTS))
    return sorted({path.parents[4] for path in points})


def check_bundles(root: Path, command: str | None) -> CheckReport:
    report = CheckReport(root, f"Endpoints {ENDPOINTS.version}")
    for bundle in find_bundles(root):
        findings = Findings(in_tree=report.findings)
        for each in _run_official(command or OFFICIAL, bundle):
            if level := _LEVELS.get(each["severity"]):
                path = bundle / os.path.relpath(each.get("path") or bundle, bundle)
                found = f"{each['rule']}: {each['message']}"
                findings.add(level, Rule.ENDPOINTS, path, found, "", each.get("fix") or "")
        check_for_keys(sorted(bundle.rglob("*")), findings)
        owner = SubmitterPaths(root, ROUNDS[LATEST_ROUND], "", str(bundle.relative_to(root)))
        for point in sorted(path.parent for path in bundle.glob(_POINTS)):
            try:
                _check_window(point, findings)
            except FileError as error:
                findings.error(Rule.UNREADABLE_FILE, point, str(error), "", "")
            own = [
                each
                for each in findings.items
                if each.path.is_relative_to(point) or point.is_relative_to(each.path)
            ]
            paths = ResultPaths(owner, *point.parts[-3:])
            report.results.append(CheckedResult(paths, own, benchmark=point.parent.name))
    return report


def _run_official(command: str, bundle: Path) -> list[dict[str, Any]]:
    """Run `check-submission`, and no other command: the others upload."""
    # Its package is named as ours is, so ours must not be on its path.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    flags = ["check-submission", str(bundle.absolute()), "--json", "--no-annotate"]
    try:
        argv = [*shlex.split(command), *flags]
        done = subprocess.run(
            argv, capture_output=True, stdin=subprocess.DEVNULL, env=environment, timeout=_TIMEOUT_S
        )
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise SetupError(
            f"cannot run MLCommons' checker ({error}). Install {OFFICIAL} in an environment of its "
            "own, and name its program with --endpoints-checker."
        ) from error
    try:
        results = json.loads(done.stdout)["results"]
        return [
            each | {key: each[key] for key in ("severity", "rule", "message")} for each in results
        ]
    except (ValueError, LookupError, TypeError) as error:
        cause = quoted(done.stderr.decode(errors="replace").strip()[-90:])
        raise SetupError(
            f"{command} ended with status {done.returncode} and no report: {cause}. "
            "Check --endpoints-checker."
        ) from error


def _check_window(point: Path, findings: Findings) -> None:
    """Hold the declared window to the events: in the point's folder, or in its `pareto` run."""
    path = point / "point.yaml"
    declared = read_yaml_object(path).get("steady_state")
    if nested(declared, "status") != "windowable":
        return
    runs = (top / point.name for top in point.absolute().parents if is_file(top / "pareto.json"))
    if not (run := next((each for each in (point, *runs) if is_file(each / EVENTS)), None)):
        remedy = f"Put the run's {EVENTS} in a copy of this folder to have it checked"
        findings.add(Level.NOT_CHECKED, Rule.STEADY_STATE, path, "the steady window", "", remedy)
        return
    requests = read_client_requests(run)
    good = [each for each in requests if not each.error]
    counted = read_json_object(point / SUMMARY.name).get("n_samples_completed")
    if counted not in (len(good), len(requests)):  # The client counts a failure as completed too.
        found, expected = f"{quoted(counted)} completed", f"{len(good)}, as in {run / EVENTS}"
        findings.error(
            Rule.STEADY_STATE, point / SUMMARY.name, found, expected, "Use one run's files"
        )
        return
    keys = ("super_pass_start", "super_pass_end", "super_pass_size")
    first, last, size = (nested(declared, "window", key) for key in keys)
    is_whole = all(type(each) is int for each in (first, last, size))
    if not (is_whole and 0 <= first <= last and 0 < size <= len(good) // (last + 1)):
        found, expected = quoted(nested(declared, "window")), f"blocks of the {len(good)} requests"
        findings.error(Rule.STEADY_STATE, path, found, expected, _RECOMPUTE)
        return
    members = good[first * size : (last + 1) * size]
    span_s = members[-1].scheduled_s - members[0].scheduled_s
    for key, value in (("n_samples", len(members)), ("duration_s", span_s)):
        stated = nested(declared, "window", key)
        if not (isinstance(stated, int | float) and math.isclose(stated, value, rel_tol=0.001)):
            found, expected = f"{key} = {quoted(stated)}", f"{value:.6g}, by the events"
            findings.error(Rule.STEADY_STATE, path, found, expected, _RECOMPUTE)
    steady = find_steady_state(good, size, ENDPOINTS.window_s)
    window = steady.steady_window
    if not window or (window.super_pass_start, window.super_pass_end) != (first, last):
        ours = f"blocks {window.super_pass_start} to {window.super_pass_end}" if window else ""
        basis = "" if is_file(run / TOKEN_COUNTS) else ", counting characters for tokens"
        found, expected = f"blocks {first} to {last}", (ours or steady.problem) + basis
        findings.suspicious(Rule.STEADY_STATE, path, found, expected, _RECOMPUTE)
