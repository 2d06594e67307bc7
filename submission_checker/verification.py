"""Verify a compliance run from its logs, and write the official files of the test."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev

from loadgen_harness.accuracy_log import LoggedReply, read_accuracy_log
from loadgen_harness.benchmarks import AUDIT_LOG_SEED, ComplianceTest
from loadgen_harness.errors import FileError
from loadgen_harness.mlperf_files import ACCURACY_LOG, DETAIL_LOG, SUMMARY_LOG
from submission_checker.accuracy import write_truncated
from submission_checker.detail_log import LogError, read_detail_log
from submission_checker.layout import ACCURACY, PERFORMANCE, VERDICT_FILES
from submission_checker.run_log import was_audited

FIRST_TOKEN_CHECK = "First token check pass"
EOS_CHECK = "EOS check pass"
LENGTH_CHECK = "Sample length check pass"
PASS, FAIL = "TEST PASS", "TEST FAIL"
SCORE, MEAN_LENGTH = "Accuracy score", "Mean output tokens"

_TEST06_FAULTS = {
    FIRST_TOKEN_CHECK: "the first token reported is not the reply's first token",
    EOS_CHECK: "the reply ends in more than one EOS",
    LENGTH_CHECK: "the token count reported is not the reply's length",
}

INT32_BYTES = 4


@dataclass(frozen=True, slots=True)
class Verification:
    test: str
    problems: Sequence[str]
    """The reasons why the test failed."""
    text: str
    """The content of the official verdict file."""


def audit_config(rules: ComplianceTest) -> str:
    """Return the audit.config that turns a run into a compliance run."""
    settings = {
        "mode": 2,  # performance
        "accuracy_log_rng_seed": AUDIT_LOG_SEED,
        "accuracy_log_sampling_target": rules.logged_samples,
    }
    if not rules.is_full_run:
        settings |= {
            "min_query_count": rules.min_queries,
            "min_duration": 0,
            "sample_concatenate_permutation": 0,
            "performance_issue_unique": int(rules.issue_unique),
        }
    return "".join(f"*.*.{key} = {value}\n" for key, value in settings.items())


def verify_test06(run: Path, eos_ids: Collection[int]) -> Verification:
    """Verify TEST06 from `run`, a folder of LoadGen's logs whose token ids are int32."""
    replies, scenario, unusable = _read_logs(run)
    faults = reply_faults(replies, INT32_BYTES, eos_ids, offline=scenario == "Offline")
    problems = [*unusable, *filter(None, faults.values())]
    lines = [
        f"{check}: {not (unusable or faults[check]) if check in faults else 'Skipped'}"
        for check in _TEST06_FAULTS
    ]
    lines.append(f"TEST06 verification {'failed' if problems else 'complete'}")
    return Verification("TEST06", problems, "\n".join(lines) + "\n")


def verify_test07(
    run: Path, rules: ComplianceTest, score: float | None, scorer_output: str = ""
) -> Verification:
    """Verify TEST07. `score` is the `exact_match` of the logged replies, if they have one."""
    replies, _, problems = _read_logs(run)
    least = rules.min_score or 0
    if score is None:
        problems.append("the replies have no score")
    elif not score >= least:
        problems.append(f"the score in performance mode is {score:g}, under the {least:g} needed")
    figures = {
        "Total samples": len(replies),
        SCORE: score,
        "Accuracy threshold": least,
        "Accuracy check pass": not problems,
    }
    return _verdict("TEST07", problems, figures, preface=scorer_output)


def verify_test09(run: Path, rules: ComplianceTest) -> Verification:
    replies, _, problems = _read_logs(run)
    lengths = [len(reply.data) // INT32_BYTES for reply in replies] or [0]
    mean, low, high = fmean(lengths), rules.min_output_tokens or 0, rules.max_output_tokens
    long_enough, short_enough = mean >= low, high is None or mean <= high
    if replies and not (long_enough and short_enough):
        bound = f"over the {high:g} allowed" if long_enough else f"under the {low:g} needed"
        problems.append(f"the mean reply has {mean:.2f} tokens, {bound}")
    figures = {
        "Total samples": len(replies),
        MEAN_LENGTH: f"{mean:.2f}",
        "Min output tokens": min(lengths),
        "Max output tokens": max(lengths),
        "Std deviation": f"{pstdev(lengths):.2f}",
        "Min threshold": low,
        "Max threshold": high,
        "Min check pass": long_enough,
        "Max check pass": short_enough,
    }
    return _verdict("TEST09", problems, figures)


def write_verification(verification: Verification, run: Path, folder: Path) -> None:
    """Fill `folder`, a submission's TESTnn, with the verdict and the logs that go with it."""
    (folder / ACCURACY).mkdir(parents=True, exist_ok=True)
    (folder / VERDICT_FILES[verification.test]).write_text(verification.text, encoding="utf-8")
    copies = {ACCURACY_LOG: ACCURACY}
    if verification.test != "TEST06":
        copies = {DETAIL_LOG: PERFORMANCE, SUMMARY_LOG: PERFORMANCE}
        if (run / ACCURACY_LOG).exists():
            write_truncated(run / ACCURACY_LOG, "", folder / ACCURACY)
    for name, place in copies.items():
        if (run / name).exists():
            (folder / place).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(run / name, folder / place / name)


def reply_faults(
    replies: Sequence[LoggedReply], width: int, eos_ids: Collection[int], *, offline: bool
) -> dict[str, str | None]:
    """Run each TEST06 check that applies, and return what it found wrong, or None."""
    failing = {
        FIRST_TOKEN_CHECK: [
            r for r in replies if len(r.first_token) < width or not r.data.startswith(r.first_token)
        ],
        EOS_CHECK: [r for r in replies if _repeats_eos(r.data, width, eos_ids)],
        LENGTH_CHECK: _wrong_count(replies, width),
    }
    return {
        check: f"{_TEST06_FAULTS[check]} in {len(bad)} of {len(replies)} replies, "
        f"such as that to sample {bad[0].qsl_idx}"
        if bad
        else None
        for check, bad in failing.items()
        if not (offline and check == FIRST_TOKEN_CHECK)
    }


def _read_logs(run: Path) -> tuple[list[LoggedReply], str | None, list[str]]:
    """Return the logged replies, LoadGen's scenario, and any reasons the logs are unusable."""
    try:
        log = read_detail_log(run / DETAIL_LOG)
        replies = list(read_accuracy_log(run / ACCURACY_LOG, strict=True))
    except (LogError, FileError) as error:
        return [], None, [str(error)]
    problems = []
    if not was_audited(log):
        problems.append("LoadGen read no audit settings, so this was an ordinary run")
    if not replies:
        problems.append("LoadGen logged no replies, so there is nothing to verify")
    elif "result_validity" not in log.values:
        problems.append("this is not a finished performance run")
    return replies, log.values.get("effective_scenario"), problems


def _verdict(
    test: str, problems: list[str], figures: Mapping[str, object], preface: str = ""
) -> Verification:
    # The official checker passes a file that holds these words anywhere.
    lines = [preface.replace(PASS, PASS.lower())] if preface else []
    lines += [f"{test} verification", *(f"{name}: {value}" for name, value in figures.items())]
    lines += [f"Problem: {problem.replace(PASS, PASS.lower())}" for problem in problems]
    lines.append(FAIL if problems else PASS)
    return Verification(test, problems, "\n".join(lines) + "\n")


def _repeats_eos(data: bytes, width: int, eos_ids: Collection[int]) -> bool:
    """Tell whether a reply ends in two EOS. Just two pass: they pad an empty reply for LoadGen."""
    last = data[-2 * width : -width], data[-width:]
    return len(data) > 2 * width and all(int.from_bytes(t, "little") in eos_ids for t in last)


def _wrong_count(replies: Sequence[LoggedReply], width: int) -> list[LoggedReply]:
    return [r for r in replies if not r.token_count or len(r.data) != r.token_count * width]


def token_width(replies: Sequence[LoggedReply]) -> int:
    """Guess the bytes per token id, which the log omits, from the reported token counts."""
    return min((INT32_BYTES, 8, 2), key=lambda width: len(_wrong_count(replies, width)))
