"""Format a score for the terminal and for MLPerf's checker, and save it in a folder."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import count, islice
from pathlib import Path

from accuracy.aggregate import Estimate, Score, ScoredSample
from accuracy.errors import ScoringError
from accuracy.tasks.text import ANY_TEXT, CONTAINS_REFERENCE, KEY_PHRASE
from accuracy.text.rouge import ROUGE_NAMES
from loadgen_harness.files import write_lines
from loadgen_harness.folder import SAMPLE_SCORES, SCORES
from loadgen_harness.mlperf_files import ACCURACY_TXT

_SAMPLES_NAMED = 5
_SUBSETS_SHOWN = 30


def format_official(score: Score) -> str:
    """Format accuracy.txt. The checker looks for `'name': digits`, so it is Python, not JSON."""
    script = score.script
    if script.own_format and score.totals:
        return script.own_format(score.metrics)
    known = {**dict.fromkeys(script.zero_if_absent, 0), **score.metrics}
    known["num-samples"] = score.metrics["gen_num"]
    values = {name: known[name] for name in script.printed or score.metrics if name in known}
    if script.is_bare:
        lines = (f"'{name}': {value:.{script.digits[name]}f}" for name, value in values.items())
        return "\nResults\n\n" + "".join(f"{line}\n" for line in lines)
    shown = {name: str(value) if name in script.quoted else value for name, value in values.items()}
    return f"\nResults\n\n{shown}\n"


def format_score(score: Score) -> str:
    answered = f"{score.answered:,} of {score.samples:,} samples answered"
    lines = [*_totals(score), *_subsets(score), *_notes(score)]
    lines += [f"- {problem}" for problem in score.problems]
    return "\n  ".join([f"Accuracy: {_verdict(score)} ({answered})", *lines])


def format_table(heading: str, groups: Mapping[str, Mapping[str, Estimate]]) -> Iterator[str]:
    """Yield a line for each metric of each group. Of the ROUGE metrics, only `rougeL` is shown."""
    rows = [
        (group if group.isprintable() else repr(group), name, estimate)
        for group, estimates in groups.items()
        for name, estimate in estimates.items()
        if name == "rougeL" or name not in ROUGE_NAMES
    ]
    width = max([len(heading), *(len(group) for group, _, _ in rows)])
    names = max([12, *(len(name) for _, name, _ in rows)])
    if rows:
        yield f"{heading:<{width}}  samples  {'metric':<{names}} {'score':>6}"
    for group, name, estimate in rows:
        numbers = f"{estimate.samples:>7,}  {name:<{names}} {estimate.value:>6.2f}"
        yield f"{group:<{width}}  {numbers}   {_interval(estimate)}".rstrip()


def some_of(indices: Collection[int]) -> str:
    """List the first few indices."""
    named = ", ".join(map(str, sorted(indices)[:_SAMPLES_NAMED]))
    return named + (", ..." if len(indices) > _SAMPLES_NAMED else "")


def key_phrase_advice(outcomes: Sequence[ScoredSample]) -> Iterator[str]:
    """Explain an exact match that is low only because the replies say more than the answer."""
    verdicts = [each.verdict for each in outcomes if each.question.task == ANY_TEXT]
    judged = sum(verdict.correct is not None for verdict in verdicts)
    containing = sum(verdict.detail == CONTAINS_REFERENCE for verdict in verdicts)
    if 2 * containing > judged:
        yield (
            f"{containing:,} of {judged:,} replies contain their reference, but are wrong because "
            f"they do not equal it. To count them as right, score with --scorer {KEY_PHRASE}"
        )


def _verdict(score: Score) -> str:
    if score.problems:
        return "FAIL"
    return "PASS" if score.bounds.targets or score.bounds.ceilings else "no target applies"


def _totals(score: Score) -> Iterator[str]:
    targets, ceilings = score.bounds.targets, score.bounds.ceilings
    missed = score.bounds.missed(score.metrics)
    for name, value in score.metrics.items():
        total, bounded = score.totals.get(name), name in targets or name in ceilings
        if not (total or bounded or name == "tokens_per_sample"):
            continue
        digits = 2 if total else int(name == "tokens_per_sample")
        line = f"{name:<17} {value:>7.{digits}f}   {_interval(total):<23}"
        if name in targets:
            line += f"   target {targets[name]:.2f}"
        if name in ceilings:
            line += f"{' to' if name in targets else '   at most'} {ceilings[name]:.2f}"
        if bounded:
            line += "   FAIL" if name in missed else "   pass"
        yield line.rstrip()


def _interval(estimate: Estimate | None) -> str:
    if estimate is None or estimate.interval is None:
        return ""
    return "95% CI {:.2f} to {:.2f}".format(*estimate.interval)


def _subsets(score: Score) -> Iterator[str]:
    yield from format_table("subset", dict(islice(score.subsets.items(), _SUBSETS_SHOWN)))
    if len(score.subsets) > _SUBSETS_SHOWN:
        yield f"and {len(score.subsets) - _SUBSETS_SHOWN:,} more subsets, in {SCORES}"


def _notes(score: Score) -> Iterator[str]:
    cut_off = f"{score.cut_off:,}" if score.knows_cut_offs else "not known without --max-new-tokens"
    if score.knows_cut_offs or score.script.log_holds == "ids":
        yield f"Cut off by the length limit: {cut_off}"
    if faults := score.faults:
        count = sum(map(len, faults.values()))
        yield f"Misjudged by known faults of the official rules, which the score keeps: {count:,}"
        for fault, samples in faults.items():
            yield f"  {len(samples):,}: {fault} (qsl_idx {some_of(samples)})"
    yield from score.notes


FORMAT = 1


def save_score(score: Score, folder: Path, *, official: bool) -> None:
    """Write the score files. Only a complete run is `official`: accuracy.txt holds no warning."""
    write_lines(map(_as_json, score.outcomes), folder / SAMPLE_SCORES)
    summary = {
        "format": FORMAT,
        "samples": score.samples,
        "answered": score.answered,
        "cut_off": score.cut_off if score.knows_cut_offs else None,
        "metrics": score.metrics,
        **asdict(score.bounds),
        "totals": score.totals,
        "subsets": score.subsets,
        "faults": score.faults,
        "problems": score.problems,
        "notes": score.notes,
    }
    write_lines([json.dumps(summary, indent=2, default=asdict)], folder / SCORES)
    _write_official(format_official(score) if official else None, folder / ACCURACY_TXT)


def _as_json(outcome: ScoredSample) -> str:
    question = outcome.question
    row = {"sample": outcome.sample, "subset": question.subset, "task": question.task}
    lengths = {"output_tokens": outcome.tokens, "cut_off": outcome.cut_off}
    verdict = asdict(outcome.verdict)
    if not outcome.verdict.fractions:
        del verdict["fractions"]
    return json.dumps(row | {"reference": question.reference} | verdict | lengths)


def _write_official(text: str | None, path: Path) -> None:
    try:
        if text is None:
            _set_aside(path)
        # Writing the same scores again would drop the `hash=` line that a submission appends.
        elif not (path.is_file() and path.read_bytes().startswith(text.encode())):
            path.write_bytes(text.encode())
    except OSError as error:
        raise ScoringError(f"{path}: cannot be written: {error.strerror}") from error


def _set_aside(path: Path) -> None:
    """Rename an old accuracy.txt: it is not these replies' score, and may be irreplaceable."""
    if path.exists():
        names = (path.with_name(f"{path.name}.{number}.old") for number in count(1))
        path.rename(next(name for name in names if not name.exists()))
