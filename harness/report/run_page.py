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
    flattened,
    settings_table,
)
from harness.report.telemetry_charts import telemetry_charts
from harness.results.stored_run import StoredRun, has_long_chunks
from harness.results.summary import format_ms
from loadgen_harness.console import counted
from loadgen_harness.result import (
    BENCH,
    STATISTICS,
    EndpointMetrics,
    HostMetrics,
    LatencyStats,
    PrefixCacheStats,
    RunResult,
)
from loadgen_harness.telemetry import read_telemetry

_MOST_ERRORS = 20
_NOTABLE_SPREAD = 1.1


def run_page(run: StoredRun) -> ReportPage:
    result = run.result
    return ReportPage(
        title=_title(result),
        subtitle=_subtitle(run),
        facts=run_facts(run),
        verdict=Cell(result.status.upper(), tone=STATUS_TONES[result.status]),
        opening=[Tiles(dict(_headlines(run))), *finding_notes(result)],
        sections=[
            Section("Failures", list(_failures(run))),
            *accuracy_sections(run),
            Section("Latency", list(_latency(run))),
            Section("Throughput", list(_throughput(result))),
            Section("Over time", list(_over_time(run))),
            Section("Speculation", list(_speculation(result))),
            Section("Endpoints", list(_endpoints(result))),
            Section("Hosts", list(_hosts(result))),
            Section("Client overhead", list(_client(run))),
            Section("Settings", _settings(run)),
        ],
    ).titled(result.settings.get("title"))


def _title(result: RunResult) -> str:
    if concurrency := result.settings.get("concurrency"):
        return f"Concurrency {concurrency:,}"
    if result.scenario == BENCH:
        return "Bench"
    kind = result.compliance or result.mode
    return f"{result.scenario} {kind}" if result.scenario else "Unfinished run"


def _subtitle(run: StoredRun) -> str:
    result = run.result
    if window := result.window:
        span = f"from {window.start_s:,.1f} to {window.end_s:,.1f} s"
        return f"Measured {span}: {counted(window.requests, 'request')}"
    if not result.model:
        return str(run.folder)
    return "" if run.scenario == BENCH else f"Benchmark {result.benchmark}"


def limit_cell(ms: float, limit_ms: float | None, otherwise: str = "") -> Cell:
    if not limit_ms:
        return Cell(format_ms(ms), otherwise)
    if ms > limit_ms:
        return Cell(format_ms(ms), f"over the limit of {format_ms(limit_ms)}", "bad")
    return Cell(format_ms(ms), f"limit {format_ms(limit_ms)}")


def p99_cell(stats: LatencyStats | None, limit_ms: float | None = None) -> Cell:
    return replace(limit_cell(stats.p99, limit_ms), detail="") if stats else Cell("-")


def hit_rate_cell(cache: PrefixCacheStats | None) -> Cell | None:
    if not (cache and (cache.hit_rate or cache.ideal_hit_rate)):
        return None
    ideal = "" if cache.ideal_hit_rate is None else f"ideal {cache.ideal_hit_rate:.1%}"
    return Cell("unknown" if cache.hit_rate is None else f"{cache.hit_rate:.1%}", ideal)


def _headlines(run: StoredRun) -> Iterator[tuple[str, Cell]]:
    result, counts = run.result, run.result.request_counts
    yield from accuracy_tiles(result)
    if result.is_timed:
        yield from _speeds(run)
    detail = f"of {counts.issued:,}" + (
        f"; {counts.failed:,} failed ({counts.failed / (counts.issued or 1):.1%})"
        if counts.failed
        else ""
    )
    if result.last_reply_s is not None and not result.resumed:
        detail += f", in {format_ms(1000 * result.last_reply_s)}"
    yield "Completed", Cell(f"{counts.completed:,}", detail, "bad" if counts.failed else "plain")
    if speculation := result.speculation:
        yield "Tokens per step", Cell(f"{speculation.tokens_per_step:.2f}", "1 with no drafts")
    is_off = not (
        result.settings.get("prefix_cache")
        or (result.prefix_cache and result.prefix_cache.hit_rate)
    )
    if not is_off and (hits := hit_rate_cell(result.prefix_cache)):
        yield "Prefix cache hit rate", hits
    if (energy := result.energy) and energy.joules_per_token is not None:
        detail = f"{energy.watts:,.0f} W, by {energy.source.upper()}"
        yield "Joules per output token", Cell(f"{energy.joules_per_token:,.3g}", detail)


def _speeds(run: StoredRun) -> Iterator[tuple[str, Cell]]:
    result = run.result
    if result.tokens_per_s is not None and result.requests_per_s is not None:
        rate = f"{result.requests_per_s:,.2f} requests/s"
        if whole := result.tokens_per_s_to_last_reply:
            rate += f"; {whole:,.1f} tokens/s up to the last reply"
        yield "Output tokens/s", Cell(f"{result.tokens_per_s:,.1f}", rate)
    if result.audio_s_per_s:
        yield "Audio s/s", Cell(f"{result.audio_s_per_s:,.1f}", "seconds transcribed a second")
    if result.scenario == "SingleStream" and result.latency_ms:
        yield "Latency p90", Cell(format_ms(result.latency_ms.p90), "MLPerf's score")
    rank = run.limit_rank
    for name in ("TTFT", "TPOT", *["Latency"] * bool(run.limit_ms("Latency"))):
        if (ms := run.at_rank(name, rank)) is not None:
            median = f"p50 {format_ms(run.at_rank(name, 50) or 0)}"
            yield f"{name} p{rank:g}", limit_cell(ms, run.limit_ms(name), median)
    if itl := result.itl_ms:
        yield "ITL p99", Cell(format_ms(itl.p99), f"p50 {format_ms(itl.p50)}")
    if goodput := run.goodput:
        detail = f"{goodput.share:.1%} within the limits"
        yield "Goodput, requests/s", Cell(f"{goodput.requests_per_s:,.2f}", detail)


def _failures(run: StoredRun) -> Iterator[Block]:
    samples = run.failures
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
    if not (result.ttft_ms and result.latency_ms):
        return
    for name in ("TTFT", "TPOT", *["Latency"] * bool(run.limit_ms("Latency"))):
        key = f"{name.lower()}_ms"
        if (stats := getattr(result, key)) and len(ms := good.values_of(key)):
            yield timing.distribution(name, ms, stats.p99, run.limit_ms(name))
    yield from _gap_charts(run)
    times = {"TTFT": result.ttft_ms, "TPOT": result.tpot_ms, "ITL": result.itl_ms}
    times |= {"Chunk gap": result.chunk_gap_ms, "Latency": result.latency_ms}
    yield _stats_table({name: stats for name, stats in times.items() if stats})
    if run.is_burst:
        yield "Every request was due at the start, so TTFT is mostly time in the queue."
    if len(result.ttft_by_turn) > 1:
        yield timing.ttft_by_turn(result.ttft_by_turn)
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


def _gap_charts(run: StoredRun) -> Iterator[Block]:
    """Draw ITL, and the chunk gaps too if they differ."""
    itl, raw, gaps = run.result.itl_ms, run.result.chunk_gap_ms, run.gaps
    if not (itl and raw and len(gaps.itl_ms)):
        return
    sample = f" From 1 in {gaps.every:,} of the requests." if gaps.every > 1 else ""
    caption = f"A gap that brings m tokens counts as m equal gaps.{sample}"
    yield timing.distribution("ITL", gaps.itl_ms, itl.p99, unit="tokens", caption=caption)
    if has_long_chunks(run.result):
        caption = f"The gaps as they came, which vLLM reports as ITL.{sample}"
        yield timing.distribution(
            "Chunk gap", gaps.chunk_gap_ms, raw.p99, unit="gaps", caption=caption
        )


def _throughput(result: RunResult) -> Iterator[Block]:
    if not (result.is_timed and result.total_tokens_per_s):
        return
    rates = {
        "Output tokens/s": result.tokens_per_s,
        "Input tokens/s": result.input_tokens_per_s,
        "Total tokens/s": result.total_tokens_per_s,
        "Requests/s": result.requests_per_s,
        "Goodput, requests/s": result.goodput.requests_per_s if result.goodput else None,
    }
    known = {name: rate for name, rate in rates.items() if rate is not None}
    parts = {"Whole system": 1}
    if each := result.per_accelerator:
        parts[f"Per accelerator ({each.accelerators:,})"] = each.accelerators
    rows = [(name, *(f"{rate / n:,.2f}" for rate in known.values())) for name, n in parts.items()]
    yield Table(("", *known), rows)
    if not result.window and known.get("Goodput, requests/s", 0) > (result.requests_per_s or 0):
        yield "LoadGen leaves one request out of its rate, so goodput can be a little higher."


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
    if result.window:
        yield "The shaded window was measured. The warm-up, ramp and drain around it were not."
    time = timing.TimeAxis.of(run.requests, result.window)
    yield timing.timeline(run.requests, time)
    yield from timing.over_time(run.requests, time)
    if telemetry := read_telemetry(run.folder):
        yield from telemetry_charts(telemetry, time)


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


_PART_COLUMNS = ("Completed", "Failed", "Tokens/s", "TTFT p50", "TTFT p99", "TPOT p50", "TPOT p99")


def _part_cells(part: EndpointMetrics | HostMetrics) -> tuple[str | Cell, ...]:
    return (
        f"{part.completed:,}",
        Cell(f"{part.failed:,}", tone="bad" if part.failed else "plain"),
        "-" if part.tokens_per_s is None else f"{part.tokens_per_s:,.1f}",
        *(
            format_ms(getattr(stats, rank)) if stats else "-"
            for stats in (part.ttft_ms, part.tpot_ms)
            for rank in ("p50", "p99")
        ),
    )


def _endpoints(result: RunResult) -> Iterator[Block]:
    if rows := [(each.url, *_part_cells(each)) for each in result.endpoints]:
        yield Table(("Endpoint", *_PART_COLUMNS), rows)
    if rows and not result.window:
        yield "The client measured these times, which are slightly below LoadGen's."


def _hosts(result: RunResult) -> Iterator[Block]:
    rows = [
        (each.name, *_part_cells(each), format_ms(each.clock_error_ms)) for each in result.hosts
    ]
    if rows:
        yield Table(("Host", *_PART_COLUMNS, "Clock error"), rows)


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


def _settings(run: StoredRun) -> list[Table]:
    settings, system = run.result.settings, flattened(run.result.system)
    if run.result.window:  # LoadGen had no part in it.
        settings = settings | {"user_conf": None}
        system.pop("packages.mlcommons-loadgen", None)
    return settings_table("Setting", settings) + settings_table("System", system)
