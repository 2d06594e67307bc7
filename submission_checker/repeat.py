"""Check TEST01: while LoadGen logs some of its replies, a performance run must be the same."""

from pathlib import Path

from submission_checker.accuracy import find_scores, parse_decimal
from submission_checker.case import Case
from submission_checker.files import read_text
from submission_checker.findings import Findings, Rule
from submission_checker.layout import ACCURACY, PERFORMANCE
from submission_checker.run_log import open_run_log
from submission_checker.verification import FAIL, PASS

SPEED_VERDICT = "verify_performance.txt"
SCORE_FILES = ("baseline_accuracy.txt", "compliance_accuracy.txt")
_SPEED_TOLERANCE, _SCORE_TOLERANCE = 0.1, 0.01
_RATES = ("result_samples_per_second", "result_completed_samples_per_sec")
_RERUN = "Run TEST01 again, on the system and with the settings of the performance run"


def is_as_fast(own: float, usual: float) -> bool:
    return usual > 0 and abs(own / usual - 1) <= _SPEED_TOLERANCE


def check_test01(case: Case, folder: Path, verdict: str | None) -> None:
    _check_speed(case, folder)
    if verdict is None or PASS in map(str.strip, verdict.split("\n")):
        return
    texts = [read_text(folder / ACCURACY / name, case.findings, _RERUN) for name in SCORE_FILES]
    for metric in case.benchmark.accuracy.reference if None not in texts else ():
        usual, own = (parse_decimal(("", *find_scores(text or "", metric))[-1]) for text in texts)
        if not (usual and own and abs(1 - usual / own) <= _SCORE_TOLERANCE):
            found = f"other replies than the accuracy run's, with {metric} = {own}"
            expected = f"the same, or within {_SCORE_TOLERANCE:.0%} of its {usual}"
            case.findings.error(Rule.COMPLIANCE, folder / ACCURACY, found, expected, _RERUN)


def _check_speed(case: Case, folder: Path) -> None:
    verdict = read_text(path := folder / SPEED_VERDICT, case.findings, _RERUN)
    own, usual = _rate(folder / PERFORMANCE), _rate(case.paths.performance)
    if own and usual and not is_as_fast(own, usual):
        found, expected = f"{own:g} samples/s", f"within {_SPEED_TOLERANCE:.0%} of {usual:g}"
        case.findings.error(Rule.COMPLIANCE, path, found, expected, _RERUN)
    elif verdict is not None and PASS not in verdict:
        found = FAIL if FAIL in verdict else "no verdict"
        case.findings.error(Rule.COMPLIANCE, path, found, PASS, _RERUN)


def _rate(folder: Path) -> float | None:
    log = open_run_log(folder, Findings())  # Other checks report a log that cannot be read.
    return next(filter(None, map(log.detail.number, _RATES)), None) if log else None
