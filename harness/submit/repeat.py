"""Verify TEST01, a repeat of the performance run that logs replies, against the other runs."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from accuracy.errors import ScoringError
from accuracy.output import format_official
from accuracy.questions import questions_of
from accuracy.scorer import ScoringOptions
from accuracy.sources.log import score_log
from dataset import iter_rows
from harness.submit.saved import SubmissionRun
from loadgen_harness.accuracy_log import read_accuracy_log
from loadgen_harness.console import warn
from loadgen_harness.files import write_lines
from loadgen_harness.folder import SAMPLES
from loadgen_harness.mlperf_files import ACCURACY_LOG, DETAIL_LOG, SUMMARY_LOG
from submission_checker.accuracy import write_truncated
from submission_checker.layout import ACCURACY, PERFORMANCE, VERDICT_FILES
from submission_checker.repeat import SCORE_FILES, SPEED_VERDICT, is_as_fast
from submission_checker.verification import FAIL, PASS


def write_test01(test: SubmissionRun, runs: Sequence[SubmissionRun], folder: Path) -> None:
    """Write the official files. The checker reports those that a missing run leaves out."""
    by_kind, log = {run.kind: run for run in runs}, test.folder / ACCURACY_LOG
    (folder / PERFORMANCE).mkdir(parents=True, exist_ok=True)
    for name in (DETAIL_LOG, SUMMARY_LOG):
        shutil.copyfile(test.folder / name, folder / PERFORMANCE / name)
    write_truncated(log, "", folder / ACCURACY)
    if timed := by_kind.get("performance"):
        usual, own = (run.result.requests_per_s or 0 for run in (timed, test))
        passes = is_as_fast(own, usual) and timed.result.status == test.result.status == "valid"
        lines = [f"Reference score = {usual}", f"Test score = {own}", PASS if passes else FAIL]
        write_lines(lines, folder / SPEED_VERDICT)
    if not (scored := by_kind.get("accuracy")):
        return
    usual_replies = {r.qsl_idx: r.data for r in read_accuracy_log(scored.folder / ACCURACY_LOG)}
    logged = [(reply.qsl_idx, reply.data) for reply in read_accuracy_log(log)]
    baseline = [(sample, usual_replies.get(sample, b"")) for sample, _ in logged]
    changed = sum(own != usual for own, usual in zip(logged, baseline, strict=True))
    lines = [f"Logged replies: {len(logged)}", f"Unlike those of the accuracy run: {changed}"]
    write_lines([*lines, FAIL if changed or not logged else PASS], folder / VERDICT_FILES["TEST01"])
    if not changed:
        return
    # Batching can change a reply. The rules then compare the scores of the same samples.
    try:
        for name, replies in zip(SCORE_FILES, (baseline, logged), strict=True):
            write_lines([_scores(replies, scored)], folder / ACCURACY / name)
    except ScoringError as error:
        warn(f"scoring TEST01 failed: {error}")


def _scores(replies: Sequence[tuple[int, bytes]], accuracy: SubmissionRun) -> str:
    scorer, tokenizer = (accuracy.result.settings[key] for key in ("scorer", "tokenizer"))
    questions = questions_of(iter_rows(accuracy.folder / SAMPLES), scorer, ScoringOptions())
    with tempfile.TemporaryDirectory() as scratch:
        entries = [{"qsl_idx": sample, "data": data.hex()} for sample, data in replies]
        write_lines([json.dumps(entries)], log := Path(scratch, ACCURACY_LOG))
        score = score_log(log, questions, tokenizer=tokenizer, scorer=scorer, sampled=True)
    return format_official(score).rstrip()
