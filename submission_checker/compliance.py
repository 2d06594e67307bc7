"""Check each compliance test of a result: its verdict, and whether its logs support it."""

import re
from pathlib import Path

from loadgen_harness.accuracy_log import read_accuracy_log
from loadgen_harness.errors import FileError
from loadgen_harness.mlperf_files import ACCURACY_LOG
from submission_checker.accuracy import MAX_LOG_BYTES
from submission_checker.case import Case
from submission_checker.files import is_file, is_folder, read_bytes, read_text, require
from submission_checker.findings import Level, Rule, quoted
from submission_checker.layout import ACCURACY, PERFORMANCE, VERDICT_FILES
from submission_checker.repeat import check_test01
from submission_checker.run_log import COPY_AGAIN, check_scenario, open_run_log, was_audited
from submission_checker.verification import (
    EOS_CHECK,
    FAIL,
    FIRST_TOKEN_CHECK,
    LENGTH_CHECK,
    MEAN_LENGTH,
    PASS,
    SCORE,
    reply_faults,
    token_width,
)


def check_compliance(case: Case) -> None:
    for test in case.benchmark.compliance:
        folder = case.paths.compliance(test)
        path = folder / VERDICT_FILES[test]
        if case.is_waived:
            if is_file(path):  # the official checker opens it all the same
                read_text(path, case.findings, COPY_AGAIN)
            continue
        if not is_folder(folder):
            expected = f"the files of {test}"
            case.findings.error(Rule.COMPLIANCE, folder, "no such folder", expected, _rerun(test))
            continue
        verdict = read_text(path, case.findings, _rerun(test))
        if test == "TEST06":
            if verdict is not None:
                _check_three_verdicts(case, path, verdict)
            _check_replies(case, folder / ACCURACY / ACCURACY_LOG)
        else:
            if test == "TEST01":
                check_test01(case, folder, verdict)
            elif verdict is not None:
                _check_verdict(case, test, path, verdict)
            _check_audit_run(case, test, folder)


def _rerun(test: str) -> str:
    return f"Run the test, as with `loadgen-harness run --compliance {test}`, until it passes"


def _check_three_verdicts(case: Case, path: Path, verdict: str) -> None:
    lines, remedy = [line.strip() for line in verdict.split("\n")], _rerun("TEST06")
    for check in (FIRST_TOKEN_CHECK, EOS_CHECK, LENGTH_CHECK):
        passed, skipped = f"{check}: True", f"{FIRST_TOKEN_CHECK}: Skipped"
        said = [line for line in lines if check in line]
        if passed not in said and skipped not in said:
            found = quoted(said[0]) if said else "no such line"
            case.findings.error(Rule.COMPLIANCE, path, found, repr(passed), remedy)
            continue
        allowed = (passed, skipped) if case.scenario == "Offline" else (passed,)
        if others := [line for line in said if line not in allowed]:
            case.findings.suspicious(Rule.COMPLIANCE, path, quoted(others[0]), repr(passed), remedy)


def _check_replies(case: Case, path: Path) -> None:
    if not require(path, case.findings, COPY_AGAIN, Level.SUSPICIOUS):
        return
    try:
        replies = list(read_accuracy_log(path, strict=True))
    except FileError as error:
        faults = [str(error).replace(str(path), "the log")]
    else:
        eos_ids, offline = case.benchmark.eos_token_ids, case.scenario == "Offline"
        checks = reply_faults(replies, token_width(replies), eos_ids, offline=offline)
        faults = list(filter(None, checks.values())) if replies else ["an empty log"]
    for fault in faults:
        expected = "the whole log of a TEST06 run that passes"
        case.findings.suspicious(Rule.COMPLIANCE_LOG, path, fault, expected, _rerun("TEST06"))


def _check_verdict(case: Case, test: str, path: Path, verdict: str) -> None:
    if PASS not in verdict or FAIL in verdict:
        level = Level.SUSPICIOUS if PASS in verdict else Level.ERROR
        found = FAIL if FAIL in verdict else "no verdict"
        case.findings.add(level, Rule.COMPLIANCE, path, found, PASS, _rerun(test))
        return
    rules = case.benchmark.compliance[test]
    if test == "TEST07":
        label, low, high = SCORE, rules.min_score or 0, None
    else:
        label, low, high = MEAN_LENGTH, rules.min_output_tokens or 0, rules.max_output_tokens
    match = re.search(rf"^{label}: ([0-9]+\.?[0-9]*)$", verdict, re.MULTILINE)
    if not match or not low <= float(match[1]) <= (high or float(match[1])):
        found = f"{PASS} with {match[0] if match else 'no ' + label}"
        expected = f"{low:g} to {high:g}" if high else f"at least {low:g}"
        case.findings.suspicious(Rule.COMPLIANCE, path, found, expected, _rerun(test))


def _check_audit_run(case: Case, test: str, folder: Path) -> None:
    path, level = folder / ACCURACY / ACCURACY_LOG, Level.SUSPICIOUS
    start = read_bytes(path, case.findings, COPY_AGAIN, level, most=MAX_LOG_BYTES)
    if start is not None and b'"qsl_idx"' not in start:
        expected = f"the replies that {test} verified"
        case.findings.suspicious(Rule.COMPLIANCE_LOG, path, "an empty log", expected, _rerun(test))
    if log := open_run_log(folder / PERFORMANCE, case.findings, level):
        check_scenario(case, log, level)
        if not was_audited(log.detail):
            expected = f"a run under the audit.config of {test}"
            log.report(level, Rule.COMPLIANCE_LOG, "an ordinary run", expected, _rerun(test))
