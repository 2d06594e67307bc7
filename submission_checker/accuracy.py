"""Check an accuracy run, its truncated log, and the scores in `accuracy.txt`."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from loadgen_harness.mlperf_files import ACCURACY_LOG, ACCURACY_TXT, SUMMARY_LOG
from submission_checker import run_log
from submission_checker.case import Case
from submission_checker.files import read_bytes, read_text, require
from submission_checker.findings import Findings, Level, Rule, quoted
from submission_checker.run_log import COPY_AGAIN

_TRUNCATE = "Package the whole log with `loadgen-harness submit`, or truncate_accuracy_log.py"

# In the order of the official summary, and as it spells them.
METRICS = {
    "rouge1": "ROUGE1",
    "rouge2": "ROUGE2",
    "rougeL": "ROUGEL",
    "rougeLsum": "ROUGELSUM",
    "exact_match": "exact_match",
    "gen_len": "GEN_LEN",
    "tokens_per_sample": "TOKENS_PER_SAMPLE",
    "gsm8k": "gsm8k_accuracy",
    "mbxp": "mbxp_accuracy",
    "word_accuracy": "ACCURACY",
    "category_f1": "F1_HIERARCHICAL",
}
_OWN_FORMS = {
    "word_accuracy": r"^Word Error Rate:.*, accuracy=([0-9.]+)%",
    "category_f1": r'^\{.*"f1":\s*([0-9.]+(?:e-[0-9]+)?).*\}',
}
"""How the scripts of Whisper and Qwen3-VL print their scores."""
_LENGTHS = ("gen_len", "tokens_per_sample")
MAX_LOG_BYTES = 10240
GAP = b"\n\n...\n\n"
_END_BYTES = 4096


def check_accuracy(case: Case) -> Mapping[str, str]:
    """Check the accuracy run and accuracy.txt, and return the scores by metric."""
    folder, findings = case.paths.accuracy, case.findings
    samples = case.benchmark.for_accuracy().samples
    require(folder / SUMMARY_LOG, findings, COPY_AGAIN, Level.SUSPICIOUS)
    _check_run(case, samples)
    whole_log = _check_log(folder / ACCURACY_LOG, samples, findings)

    path = folder / ACCURACY_TXT
    if (text := read_text(path, findings, "Score the accuracy run, and save the output")) is None:
        return {}
    _check_hash(case, path, text, whole_log)
    for key in ("gen_num", "num-samples"):
        if (counts := find_values(text, key)) and parse_decimal(counts[-1]) != samples:
            found, remedy = f"{key} = {counts[-1]}", "Score the whole log of a full accuracy run"
            findings.suspicious(Rule.SAMPLE_COUNT, path, found, str(samples), remedy)
    return check_scores(case, text)


def _check_run(case: Case, samples: int) -> None:
    if (log := run_log.open_run_log(case.paths.accuracy, case.findings)) is None:
        return
    run_log.check_run(case, log, "accuracy")

    remedy = "Run on the whole data set"
    used, loaded = "effective_accuracy_sample_count", "qsl_reported_total_count"
    if used in log.detail.values:
        log.equal(Level.ERROR, Rule.SAMPLE_COUNT, used, samples, remedy)
        if log.get(used) == samples:
            log.at_least(Level.SUSPICIOUS, Rule.SAMPLE_COUNT, loaded, samples, remedy)
    else:
        log.equal(Level.ERROR, Rule.SAMPLE_COUNT, loaded, samples, remedy)


def _check_log(path: Path, samples: int, findings: Findings) -> bytes | None:
    """Check the accuracy log, and return it if it was too short to be truncated."""
    if (data := read_bytes(path, findings, _TRUNCATE, most=MAX_LOG_BYTES + 1)) is None:
        return None
    if len(data) > MAX_LOG_BYTES:
        found, expected = f"{path.stat().st_size} bytes", f"at most {MAX_LOG_BYTES}"
        findings.error(Rule.TRUNCATION, path, found, expected, _TRUNCATE)
        return None
    data = data.replace(b"\r\n", b"\n")
    # The ends of a log of long replies may hold one entry between them, or half of one.
    replies = data.count(b'"qsl_idx"')
    if replies == 0 or (GAP not in data and replies < samples):
        found, expected = f"{replies} replies", f"{samples}, or the two ends of such a log"
        remedy = "Take the log of the accuracy run, not of the performance run"
        findings.suspicious(Rule.ACCURACY_LOG, path, found, expected, remedy)
        return None
    return None if GAP in data else data


def _check_hash(case: Case, path: Path, text: str, whole_log: bytes | None) -> None:
    hashes = re.findall(r"^hash=(\w+)$", text, re.MULTILINE)
    expected = "hash= and the SHA-256 of the whole log"
    if not hashes:
        level = Level.SUSPICIOUS if case.is_waived else Level.ERROR
        found, remedy = "no hash line", _TRUNCATE
        if loose := re.search(r"^.*\bhash *=.*$", text, re.MULTILINE):
            found, remedy = quoted(loose[0]), "Put the hash alone on its line, with no spaces"
        case.findings.add(level, Rule.HASH, path, found, expected, remedy)
        return
    digest = hashlib.sha256(whole_log).hexdigest() if whole_log else "[0-9a-f]{64}"
    if not re.fullmatch(digest, hashes[-1].lower()):
        expected = f"hash={digest}" if whole_log else expected
        case.findings.suspicious(Rule.HASH, path, quoted(f"hash={hashes[-1]}"), expected, _TRUNCATE)


def find_values(text: str, key: str) -> list[str]:
    """Find each `'key': value`. An exponent is kept, so that `parse_decimal` refuses it."""
    gap = r"[ \t]+'?" if key.startswith("rouge") else r"[ \t]"
    return re.findall(rf"'{re.escape(key)}':{gap}([0-9.]+(?:[eE][-+]?[0-9]+)?)", text)


def find_scores(text: str, metric: str) -> list[str]:
    own = _OWN_FORMS.get(metric)
    return find_values(text, metric) or (re.findall(own, text, re.MULTILINE) if own else [])


def parse_decimal(value: str) -> float | None:
    return float(value) if re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", value) else None


def check_scores(case: Case, text: str) -> Mapping[str, str]:
    """Check the scores, and return those that have a target, as the file writes them."""
    floors, ceilings = case.benchmark.accuracy_targets, case.benchmark.accuracy_ceilings
    path, scores = case.paths.accuracy / ACCURACY_TXT, {}
    bounded = floors | ceilings
    for metric in (metric for metric in METRICS | bounded if metric in bounded):
        low, high = floors.get(metric), ceilings.get(metric)
        if low and metric == "category_f1" and not find_values(text, metric):
            low = round(low / 100, 11)  # The official script prints a fraction.
        rule = Rule.OUTPUT_LENGTH if metric in _LENGTHS else Rule.ACCURACY
        expected = " and ".join(
            f"{words} {bound:.12g}"
            for words, bound in (("at least", low), ("at most", high))
            if bound is not None
        )
        values = find_scores(text, metric)
        if low is not None and values:
            scores[metric] = values[-1]
        elif low is not None:
            level = Level.SUSPICIOUS if case.is_waived else Level.ERROR
            remedy = f"Write it as '{metric}': 12.34, with single quotes and a bare number"
            case.findings.add(level, rule, path, f"no {metric}", expected, remedy)
        for value in dict.fromkeys(values):
            if (number := parse_decimal(value)) is None:
                found = f"{metric} = {quoted(value)}"
                case.findings.error(rule, path, found, expected, "Write it as a plain decimal")
            elif not case.is_waived and not (low or 0) <= number <= (high or number):
                case.findings.error(rule, path, f"{metric} = {value}", expected, _remedy(metric))
    return scores


def _remedy(metric: str) -> str:
    if metric in _LENGTHS:
        return "Check the output limit, the stop tokens and the chat template, and run again"
    return "Check the weights, the quantization and the prompts, and run again"


def write_truncated(log: Path, scores: str, folder: Path) -> None:
    """Save the ends of `log`, and `scores` with its hash, as the official script does."""
    with log.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        kept = file.read(_END_BYTES)
        if len(kept) == _END_BYTES:
            file.seek(-_END_BYTES, os.SEEK_END)
            kept += GAP + file.read()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ACCURACY_LOG).write_bytes(kept)
    (folder / ACCURACY_TXT).write_text(f"{scores}\nhash={digest}\n", encoding="utf-8")
