"""Execute one run on a started backend: warm up, size it, send the load, score it and save it."""

import asyncio
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from accuracy.aggregate import Score
from accuracy.errors import ScoringError
from accuracy.sources.run import score_run
from backends import BackendError
from backends.metering import Metered
from dataset import write_samples
from harness.config.plan import RunPlan
from harness.execution.compliance import verify
from harness.execution.fingerprint import REPLIES, fingerprint
from harness.execution.progress import show_progress
from harness.execution.resume import note_work, take_over
from harness.execution.run import Run
from harness.execution.session import Session
from harness.load.loadgen import LoadGenError, log_encoder, start_loadgen
from harness.load.loadgen_settings import FEWEST_QUERIES
from harness.load.source import EarlyStop, LoadVerdict
from harness.load.sut import Sut
from harness.load.warmup import needs_probe, probe, sized, warm_up
from harness.load.workload import Workload
from harness.report.writing import report_after_run
from harness.results.request_log import RequestLog
from harness.results.summary import print_summary
from harness.results.system import release_free_memory
from harness.tasks import guarded, in_thread
from loadgen_harness.config import write_config
from loadgen_harness.console import counted, say, warn
from loadgen_harness.errors import FileError, saving
from loadgen_harness.findings import NOT_SCORED, Finding
from loadgen_harness.folder import REQUESTS, RESULT, RESUME, SAMPLES, clear_outcome, locked
from loadgen_harness.result import RunResult
from loadgen_harness.stored import write_json
from submission_checker.detail_log import LogError

_MOST_RESIZES = 4
_RESUME_ADVICE = "The same command with --resume generates only the replies that are missing."
_RERUN_ADVICE = (
    "This run must be made again; --resume keeps the earlier runs of a search or a sweep."
)


async def execute_run(
    session: Session, plan: RunPlan, workload: Workload, folder: Path
) -> RunResult:
    """Run one mode and save its result in `folder`. If cancelled, save a partial result."""
    run = Run(plan, folder, plan.load.for_samples(len(workload.samples)), session.info, workload)
    if plan.mode == "performance":
        write_config(plan.pinned(plan.spec), folder)
        return await time_run(session, run)
    with locked(folder):
        _prepare_for_accuracy(session, run, workload)
        result = await _result_of(session, run, workload)
    if result.status == "failed":
        save_result(run, result)
        say(_RESUME_ADVICE)
        return result
    return save_result(run, *await _score(run, result))


async def time_run(session: Session, run: Run) -> RunResult:
    """Execute and save a performance run that the caller has set up."""
    assert run.workload is not None
    return save_result(run, await _result_of(session, run, run.workload))


def save_result(run: Run, result: RunResult, score: Score | None = None) -> RunResult:
    """Write the result and its report. The summary is printed even if that fails."""
    saved = False
    try:
        with saving(_RESUME_ADVICE if run.plan.mode == "accuracy" else _RERUN_ADVICE):
            write_json(result, run.folder / RESULT)
        saved = True
    finally:
        if not (run.quiet and saved):
            print_summary(result, run.folder if saved else None, score)
    release_free_memory()
    report_after_run(run.folder)
    return result


def _prepare_for_accuracy(session: Session, run: Run, workload: Workload) -> None:
    plan, folder = run.plan, run.folder
    work = fingerprint(REPLIES, plan, session.info, workload)
    if plan.spec.resume:
        run.answered = take_over(folder, work)
        clear_outcome(folder)
        run.log = RequestLog(folder / REQUESTS, [record for record, *_ in run.answered.values()])
        done, total = len(run.answered), len(workload.samples)
        say(f"Resuming: {done:,} of {total:,} samples have their replies")
    note_work(folder, work)
    write_config(plan.pinned(plan.spec), folder, replace=plan.spec.resume)
    write_samples(workload.samples, folder / SAMPLES, with_messages=True)


async def _result_of(session: Session, run: Run, workload: Workload) -> RunResult:
    try:
        run.refused_fields = session.client.refused_fields
        await warm_up(session.client, workload.request(0))
        if run.load.is_short_audit:
            result, tokenizer = run.finished(await _send(session, run, workload)), session.tokenizer
            assert tokenizer is not None
            return await in_thread(lambda: verify(run, result, tokenizer))
        if run.load.audit:
            say("TEST01 gets its verdict from `submit`, which compares it with the other runs")
        if run.plan.mode == "performance" and run.load.target_qps is None:
            return run.finished(await _send_self_sized(session, run, workload))
        return run.finished(await _send(session, run, workload))
    except EarlyStop as stop:
        return run.stopped_early(str(stop))
    except (BackendError, LoadGenError, LogError, OSError) as error:
        return run.aborted(error)
    except asyncio.CancelledError:
        save_result(run, run.interrupted())
        raise


async def _send_self_sized(session: Session, run: Run, workload: Workload) -> LoadVerdict:
    """Send a load that has no target rate, and send a larger one if it ends too soon."""
    if needs_probe(run.load, session.info):
        if not run.quiet:
            say("Probing the backend's speed, to size the run")
        qps = await probe(session.client, workload, run.load, run.max_concurrency)
        run.load = sized(run.load, qps)
    elif run.load.min_duration_ms:
        run.load = replace(run.load, target_qps=run.load.qps)
    verdict = await _send(session, run, workload)
    for _ in range(_MOST_RESIZES):
        if verdict.reached_qps is None:
            break
        say(
            f"The run ended before the minimum of {run.load.min_duration_s:g} s. "
            f"Running it again, sized for its {verdict.reached_qps:.4g} requests/s"
        )
        run.load = sized(run.load, verdict.reached_qps)
        run.start_afresh()
        verdict = await _send(session, run, workload)
    return verdict


async def _send(session: Session, run: Run, workload: Workload) -> LoadVerdict:
    plan, backend, total = run.plan, session.backend, len(workload.samples)
    planned = run.load.planned_queries(plan.mode, total)
    if not run.quiet:
        _announce(run, planned)
    if isinstance(backend, Metered):
        await backend.begin_run()
    to_log = log_encoder(plan.data.scorer, session.tokenizer)
    with short_collections(), run.log as log:
        async with start_loadgen(run.load, plan.mode, total, run.folder, to_log) as source:
            sut = Sut(
                source,
                session.client,
                workload,
                log,
                checks=run.reply_checks,
                max_concurrency=run.max_concurrency,
                accuracy=plan.mode == "accuracy",
                answered=run.answered,
                stop_condition=run.stop_condition,
            )
            label = run.folder.name if run.quiet else plan.label
            await guarded(sut.serve(), show_progress(label, lambda: planned, log, session.client))
    if isinstance(backend, Metered):
        run.backend_stats = await backend.end_run()
    return source.verdict(run.metrics(whole=not log.failed))


@contextmanager
def short_collections() -> Iterator[None]:
    """Keep the garbage collector off the tokenizer's and the data's objects.

    Walking them would hold up the timestamps for a tenth of a second. It also runs seldom, since
    most objects are tokens' times, which are freed without it.
    """
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def _announce(run: Run, planned: int) -> None:
    load = run.load
    pace = f" at {load.qps:g} a second, about {planned / load.qps:,.0f} s"
    requests = counted(planned, "request")
    say(f"{run.plan.label}: {requests}{pace if load.scenario == 'Server' else ''}")
    least = FEWEST_QUERIES[load.scenario]
    if run.plan.mode == "performance" and planned < least and not load.is_short_audit:
        warn(f"that is too few for a valid run, which --min-queries {least} would give")


async def _score(run: Run, result: RunResult) -> tuple[RunResult, Score | None]:
    # The scorer works from the folder. Were we killed now, it must not hold a valid result.
    unscored = structs.replace(result, status="invalid", reasons=[*result.reasons, NOT_SCORED])
    try:
        write_json(unscored, run.folder / RESULT)
    except FileError:
        return unscored, None  # The caller tries again, and reports the cause.
    (run.folder / RESUME).unlink()
    try:
        score = await in_thread(lambda: score_run(run.folder, run.plan.data.scoring))
    except asyncio.CancelledError:
        say(f"{run.folder}: {NOT_SCORED}")
        report_after_run(run.folder)
        raise
    except ScoringError as error:
        failure = Finding("scoring_failed", f"scoring failed: {error}")
        return structs.replace(unscored, reasons=[*result.reasons, failure]), None
    reasons = result.reasons + score.problems
    status = "invalid" if reasons else "valid"
    return structs.replace(result, status=status, reasons=reasons, accuracy=score.metrics), score
