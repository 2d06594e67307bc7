"""Print a result in a few aligned lines."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from textwrap import indent

from accuracy.aggregate import Score
from accuracy.output import format_score
from loadgen_harness.console import show
from loadgen_harness.result import STATISTICS, RunResult

_COLOURS = {"valid": "32", "invalid": "31", "failed": "31", "interrupted": "33"}
_LABEL = 12
_COLUMN = 11
_TURNS_SHOWN = 6


def print_summary(result: RunResult, folder: Path | None, score: Score | None) -> None:
    verdict = _bold(result.status.upper(), _COLOURS[result.status])
    lines = [
        f"\n{run_title(result)}: {verdict}",
        _line("Model", what_ran(result.model, result.backend, result.benchmark)),
        *_throughput(result),
        *_totals(result),
        *_table(result),
        *_turns(result),
        *_endpoints(result),
        *_replay(result),
        *([indent(format_score(score), "  ")] if score else []),
        *([_line("Faster", result.faster)] if result.faster and result.is_timed else []),
        *(_line("Deviation", text) for text in result.deviations),
        *(_line("Warning", text) for text in result.warnings),
        *(
            _line("Cause", text)
            for text in result.reasons
            if not (score and text in score.problems)
        ),
        *([_line("Saved in", str(folder))] if folder else []),
    ]
    show("\n".join(lines))


def run_title(result: RunResult) -> str:
    if "load" in result.settings:
        return f"Bench, {result.settings['load']}"
    return f"{result.scenario} {result.compliance or result.mode}"


def what_ran(model: str, backend: str, benchmark: str) -> str:
    return f"{model} ({backend})" + (benchmark and f", benchmark {benchmark}")


def _throughput(result: RunResult) -> Iterator[str]:
    if not result.is_timed or result.tokens_per_s is None:
        return
    tokens = _bold(f"{result.tokens_per_s:,.1f} tokens/s")
    yield _line("Throughput", f"{tokens}, {result.requests_per_s:,.2f} requests/s")
    if result.audio_s_per_s:
        yield _line("Audio", f"{result.audio_s_per_s:,.1f} s transcribed a second")
    if window := result.window:
        yield _line(
            "",
            f"{result.input_tokens_per_s:,.1f} input tokens/s, "
            f"{result.total_tokens_per_s:,.1f} in all",
        )
        if each := result.per_accelerator:
            yield _line(
                "",
                f"{each.tokens_per_s:,.1f} tokens/s for each of {each.accelerators:,} accelerators",
            )
        yield _line(
            "Steady" if result.steady_state and result.steady_state.steady_window else "Window",
            f"{window.start_s:,.2f} to {window.end_s:,.2f} s, in which "
            f"{window.requests:,} of the {result.request_counts.issued:,} requests were due",
        )
    if good := result.goodput:
        yield _line(
            "Goodput", f"{good.requests_per_s:,.2f} requests/s; {good.share:.1%} met the limits"
        )
    if energy := result.energy:
        per_token = f", {energy.joules_per_token:,.3g} J a token" if energy.joules_per_token else ""
        yield _line("Energy", f"{energy.watts:,.1f} W{per_token} ({energy.source})")
    if (whole := result.tokens_per_s_to_last_reply) and result.duration_s:
        yield _line(
            "",
            f"LoadGen counts only the first {format_ms(1000 * result.duration_s)}; "
            f"up to the last reply it is {whole:,.1f} tokens/s",
        )


def _totals(result: RunResult) -> Iterator[str]:
    if result.last_reply_s is not None or result.resumed:
        requests = result.request_counts
        failed = f", {requests.failed:,} failed" if requests.failed else ""
        took = format_ms(1000 * max(result.last_reply_s or 0, result.duration_s or 0))
        when = f", {result.resumed:,} of them before --resume" if result.resumed else f" in {took}"
        yield _line(
            "Requests", f"{requests.completed:,} of {requests.issued:,} completed{when}{failed}"
        )
        is_uncounted = result.audio_s_per_s and not result.tokens.input
        counted_in = "" if is_uncounted else f"{result.tokens.input:,} in, "
        yield _line("Tokens", f"{counted_in}{result.tokens.output:,} out")
    if (cache := result.prefix_cache) and (cache.hit_rate or cache.ideal_hit_rate):
        rate = "not reported" if cache.hit_rate is None else f"{cache.hit_rate:.1%}"
        ideal = "" if cache.ideal_hit_rate is None else f"; the ideal is {cache.ideal_hit_rate:.1%}"
        off = "" if result.settings.get("prefix_cache") else " (with --no-prefix-cache)"
        yield _line("Cache hits", f"{rate}{off}{ideal}")
    if result.speculation:
        yield _line("Speculation", str(result.speculation))


def _table(result: RunResult) -> Iterator[str]:
    if not (result.ttft_ms and result.latency_ms):
        return
    rank = result.settings.get("limits", {}).get("percentile", 99)
    yield _line("", "".join(f"{name:>{_COLUMN}}" for name in STATISTICS))
    for label, stats in (
        ("TTFT", result.ttft_ms),
        ("TPOT", result.tpot_ms),
        ("ITL", result.itl_ms),
        ("Chunk gap", result.chunk_gap_ms if result.chunk_gap_ms != result.itl_ms else None),
        ("Latency", result.latency_ms),
    ):
        if stats:
            values = (getattr(stats, name) for name in STATISTICS)
            cells = "".join(f"{'' if ms is None else format_ms(ms):>{_COLUMN}}" for ms in values)
            limit_ms = result.limits_ms.get(label.lower())
            limit = f"   p{rank:g} limit {format_ms(limit_ms)}" if limit_ms else ""
            yield _line(label, cells + limit)


def _turns(result: RunResult) -> Iterator[str]:
    if turns := result.ttft_by_turn:
        medians = ", ".join(format_ms(each.ttft_ms.p50) for each in turns[:_TURNS_SHOWN])
        yield _line("By turn", f"p50 TTFT {medians}{', ...' if turns[_TURNS_SHOWN:] else ''}")


def _replay(result: RunResult) -> Iterator[str]:
    """Show what only an agentic replay has."""
    if not (result.window and result.accuracy):
        return
    if rate := result.e2e_avg_interactivity:
        yield _line("Per user", f"{rate:,.1f} tokens/s (e2e_avg_interactivity)")
    scores = ", ".join(f"{name} {value:.10g}" for name, value in result.accuracy.items())
    held = "" if result.settings.get("accuracy_targets") else " (no target applies)"
    yield _line("Accuracy", scores + held)


def _endpoints(result: RunResult) -> Iterator[str]:
    if len(result.endpoints) < 2:
        return
    width = max(len(endpoint.url) for endpoint in result.endpoints)
    for endpoint in result.endpoints:
        parts = [f"{endpoint.completed:,} completed"]
        if endpoint.failed:
            parts.append(f"{endpoint.failed:,} failed")
        if result.is_timed and endpoint.tokens_per_s is not None:
            parts.append(f"{endpoint.tokens_per_s:,.1f} tokens/s")
        if (ttft := endpoint.ttft_ms) and (tpot := endpoint.tpot_ms):
            parts.append(f"p99 TTFT {format_ms(ttft.p99)}, TPOT {format_ms(tpot.p99)}")
        yield _line("Endpoint", f"{endpoint.url:<{width}}  {', '.join(parts)}")


def format_ms(ms: float) -> str:
    if ms >= 999.95:
        return f"{ms / 1000:,.2f} s"
    return f"{ms:.1f} ms" if ms >= 10 else f"{ms:.2f} ms"


def _line(label: str, text: str) -> str:
    return f"  {label:<{_LABEL}}{text}"


def _bold(text: str, colour: str = "39") -> str:
    plain = not sys.stdout.isatty() or os.environ.get("NO_COLOR")
    return text if plain else f"\x1b[1;{colour}m{text}\x1b[0m"
