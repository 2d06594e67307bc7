"""A score as text: for the terminal, and for MLPerf's submission checker."""

from collections.abc import Mapping

from accuracy.metrics import SCORE_NAMES
from accuracy.score import Score


def format_official(metrics: Mapping[str, float]) -> str:
    """accuracy.txt. The checker looks for `'name': digits`, so this is Python and not JSON."""
    pairs = ", ".join(f"'{name}': {value}" for name, value in metrics.items())
    return f"\nResults\n\n{{{pairs}}}\n"


def format_score(score: Score) -> str:
    replies = int(score.metrics["gen_num"])
    lines = [f"Accuracy: {_verdict(score)} ({replies:,} of {score.samples:,} samples answered)"]
    for name in (*SCORE_NAMES, "tokens_per_sample"):
        if name in score.metrics:
            target = f"   target {score.targets[name]:.2f}" if name in score.targets else ""
            digits = 2 if name in SCORE_NAMES else 1
            lines.append(f"  {name:<18}{score.metrics[name]:>7.{digits}f}{target}")
    if score.unscored:
        lines.append(f"  No reference, so only their length counts: {score.unscored:,}")
    if phrase_only := score.without_reference - score.unscored:
        lines.append(f"  A key phrase but no reference, so left out of ROUGE: {phrase_only:,}")
    lines += [f"  - {problem}" for problem in score.problems]
    return "\n".join(lines)


def _verdict(score: Score) -> str:
    if score.problems:
        return "FAIL"
    return "PASS" if score.targets else "no target applies"
