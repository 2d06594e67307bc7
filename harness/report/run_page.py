"""The page of one run."""

from collections.abc import Iterator
from dataclasses import replace

from accuracy.output import some_of
from harness.report import timing
from harness.report.accuracy import accuracy_sections, accuracy_tiles
from harness.report.charts import CATEGORIES, Axis, bars, chart, colour
from harness.report.heading import STATUS_TONES, finding_notes, run_facts
from harness.report.page import (
    Block,
    Cell,
    ReportPage,
    Section,
    Table,
    Tiles,
    clipped,
    settings_table,
)
from harness.results.metrics import Limits, goodput
from harness.results.stored_run import StoredRun
from harness.results.summary import format_ms
from loadgen_harness.console import counted
from loadgen_harness.result import STATISTICS, LatencyStats, RunResult

_MOST_ERRORS = 20
_NOTABLE_SPREAD = 1.1


def run_page(run: StoredRun) -> ReportPage:
    result = run.result
    return ReportPage(
        title=_title(result),
        subtitle=f"Benchmark {result.benchmark}" if result.model else str(run.folder),
        facts=run_facts(run),
        verdict=Cell(result.status.upper(), tone=STATUS_TONES[result.status]),
        opening=[Tiles(dict(_headlines(run))), *finding_notes(result)],
        sections=[
            Section("Failures", list(_failures(run))),
            *accuracy_sections(run),
            Section("Latency", list(_latency(run))),
            Section("Over time", list(_over_time(run))),
            Section("Speculation", list(_speculation(result))),
            Section("Endpoints", list(_endpoints(result))),
            Section("Client overhead", list(_client(run))),
            Section(
                "Settings",
                settings_table("Setting", result.settings)
                + settings_table("System", result.system),
            ),
        ],
    ).titled(result.settings.get("title"))


def _title(result: RunResult) -> str:
    if concurrency := result.settings.get("concurrency"):
        return f"Concurrency {concurrency}"
    kind = result.compliance or result.mode
    return f"{result.scenario} {kind}" if result.scenario else "Unfinished run"


def limit_cell(ms: float, limit_ms: float | None, otherwise: str = "") -> Cell:
    if not limit_ms:
        return Cell(format_ms(ms), otherwise)
    if ms > limit_ms:
        return Cell(format_ms(ms), f"over the limit of {format_ms(limit_ms)}", "bad")
    return Cell(format_ms(ms), f"limit {format_ms(limit_ms)}")


def p99_cell(stats: LatencyStats | None, limit_ms: float | None = None) -> Cell:
    return replace(limit_cell(stats.p99, limit_ms), detail="") if stats else Cell("-")


def _headlines(run: StoredRun) -> Iterator[tuple[str, Cell]]:
    result, counts = run.result, run.result.request_counts
    yield from accuracy_tiles(result)
    if result.is_timed:
        yield from _speeds(run)
    detail = f"of {counts.issued:,}" + (f"; {counts.failed:,} failed" if counts.failed else "")
    if result.last_reply_s is not None and not result.resumed:
        detail += f", in {format_ms(1000 * result.last_reply_s)}"
    yield "Completed", Cell(f"{counts.completed:,}", detail, "bad" if counts.failed else "plain")
    if speculation := result.speculation:
        yield "Tokens per step", Cell(f"{speculation.tokens_per_step:.2f}", "1 with no drafts")


def _speeds(run: StoredRun) -> Iterator[tuple[str, Cell]]:
    result = run.result
    if result.tokens_per_s is not None and result.requests_per_s is not None:
        rate = f"{result.requests_per_s:,.2f} requests/s"
        if whole := result.tokens_per_s_to_last_reply:
            rate += f"; {whole:,.1f} tokens/s up to the last reply"
        yield "Output tokens/s", Cell(f"{result.tokens_per_s:,.1f}", rate)
    if result.scenario == "SingleStream" and result.latency_ms:
        yield "Latency p90", Cell(format_ms(result.latency_ms.p90), "MLPerf's score")
    for name, stats in (("TTFT", result.ttft_ms), ("TPOT", result.tpot_ms)):
        if stats:
            median = f"p50 {format_ms(stats.p50)}"
            yield f"{name} p99", limit_cell(stats.p99, run.limit_ms(name), median)
    limits = Limits(run.limit_ms("TTFT"), run.limit_ms("TPOT"))
    if (limits.ttft_ms or limits.tpot_ms) and result.requests_per_s and run.records:
        good, per_s = goodput(run.records, limits)
        detail = f"{good:,} within both limits, up to the last reply"
        yield "Goodput, requests/s", Cell(f"{per_s or 0:,.2f}", detail)


def _failures(run: StoredRun) -> Iterator[Block]:
    samples: dict[str, list[int]] = {}
    for record in run.records:
        if record.error is not None:
            samples.setdefault(record.error, []).append(record.sample)
    commonest = sorted(samples.items(), key=lambda item: -len(item[1]))[:_MOST_ERRORS]
    rows = [
        (Cell(f"{len(own):,} failed", f"sample {some_of(set(own))}"), clipped(error, 1000))
        for error, own in commonest
    ]
    if rows:
        yield Table(("Requests", "Cause"), rows, numeric=False)
    if len(samples) > len(rows):
        yield f"requests.jsonl has {len(samples) - len(rows):,} more causes."


def _latency(run: StoredRun) -> Iterator[Block]:
    result, good = run.result, run.completed
    if not (result.ttft_ms and result.tpot_ms and result.latency_ms):
        return
    for name, key in (("TTFT", "ttft_ms"), ("TPOT", "tpot_ms")):
        if len(ms := good.values_of(key)):
            yield timing.distribution(name, ms, getattr(result, key), run.limit_ms(name))
    yield _stats_table(
        {"TTFT": result.ttft_ms, "TPOT": result.tpot_ms, "Latency": result.latency_ms}
    )
    if run.is_burst:
        yield "Offline schedules every request at once, so TTFT is mostly time in the queue."
    limit_ms = run.limit_ms("TTFT")
    if len(good) and good.input_tokens.max() > _NOTABLE_SPREAD * good.input_tokens.min():
        length = Axis("prompt tokens", from_zero=False)
        yield timing.ttft_against(
            "TTFT against prompt length", length, good.input_tokens, good, limit_ms
        )
    if len(good) > 1 and not run.is_burst:
        yield timing.ttft_against(
            "TTFT over time", Axis("sent at (s)"), good.sent_s, good, limit_ms
        )


def _stats_table(by_name: dict[str, LatencyStats]) -> Table:
    ranks = [
        rank for rank in STATISTICS if all(getattr(s, rank) is not None for s in by_name.values())
    ]
    rows = [(name, *(format_ms(getattr(s, rank)) for rank in ranks)) for name, s in by_name.items()]
    return Table(("", *ranks), rows)


def _over_time(run: StoredRun) -> Iterator[Block]:
    result, counts = run.result, run.result.request_counts
    if not len(run.requests):
        return
    if unended := counts.issued - counts.completed - counts.failed:
        yield f"The charts omit {counted(unended, 'request')} that had not ended."
    if result.resumed:
        yield f"All charts omit the {counted(result.resumed, 'request')} from before --resume."
    yield from timing.over_time(run.requests)
    yield timing.timeline(run.requests)


def _speculation(result: RunResult) -> Iterator[Block]:
    if not (speculation := result.speculation):
        return
    yield f"Speculation: {speculation}."
    if rates := speculation.acceptance_by_position:
        drafts = enumerate(speculation.drafts_by_position, start=1)
        labels = [f"draft {position} (of {count:,})" for position, count in drafts]
        yield chart(
            "Acceptance by draft position",
            Axis("accepted (%)"),
            CATEGORIES,
            [bars("accepted", labels, [100 * rate for rate in rates], colour(2))],
            "Among the steps that drafted a position, the share that accepted all drafts up to it.",
        )


def _endpoints(result: RunResult) -> Iterator[Block]:
    rows: list[tuple[str | Cell, ...]] = [
        (
            endpoint.url,
            f"{endpoint.completed:,}",
            Cell(f"{endpoint.failed:,}", tone="bad" if endpoint.failed else "plain"),
            "-" if endpoint.tokens_per_s is None else f"{endpoint.tokens_per_s:,.1f}",
            *(
                format_ms(getattr(stats, rank)) if stats else "-"
                for stats in (endpoint.ttft_ms, endpoint.tpot_ms)
                for rank in ("p50", "p99")
            ),
        )
        for endpoint in result.endpoints
    ]
    if rows:
        times = ("TTFT p50", "TTFT p99", "TPOT p50", "TPOT p99")
        yield Table(("Endpoint", "Completed", "Failed", "Tokens/s", *times), rows)
        yield "The client measured these times, which are slightly below LoadGen's."


def _client(run: StoredRun) -> Iterator[Block]:
    client = run.result.client
    if client.send_lag_ms:
        yield _stats_table({"Send lag": client.send_lag_ms})
    if len(run.requests):
        yield timing.send_lag(run.requests)
    if client.cpu_s:
        yield (
            f"The client used {client.cpu_s:,.2f} s of CPU during the run, and at most "
            f"{client.peak_rss_mib:,.0f} MiB of memory."
        )
