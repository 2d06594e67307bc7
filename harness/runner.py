"""The course of `run`: start the backend once, then warm up, run LoadGen and judge, per mode."""

import asyncio
from dataclasses import replace

from accuracy.errors import ScoringError
from accuracy.run import score_run
from accuracy.score import Score
from backends import Backend, BackendError, BackendInfo
from dataset import length_statistics, load_tokenizer, write_samples
from harness import run_folder
from harness.client import Client
from harness.console import say, warn
from harness.errors import LoadGenError
from harness.load import EARLY_STOPPING_QUERIES
from harness.loadgen import check_schedule, start_loadgen
from harness.progress import show_progress
from harness.result import RunResult
from harness.run import Run
from harness.settings import Settings
from harness.summary import print_summary
from harness.sut import Sut
from harness.tasks import cancel_all, guarded, in_thread
from harness.verdict import achieved_qps
from harness.warmup import probe, sized, warm_up
from harness.workload import Workload
from submission_checker import DetailLog, LogError, read_detail_log

_MOST_REDOS = 4
_NOT_SCORED = "the replies have not been scored; `loadgen-harness score` does that"


class Runner:
    def __init__(self, settings: Settings, backend: Backend) -> None:
        self._settings = settings
        self._backend = backend
        self._client = Client(backend, settings.stall_timeout_s)

    async def run(self) -> list[RunResult]:
        """One result per mode, up to the first that fails. Cancelled, it saves what it has."""
        settings = self._settings
        label = f"{settings.benchmark.name}-{settings.scenario}"
        output = run_folder.OutputDir(settings.output_dir, label, settings.modes)
        first, *later = settings.modes
        run = Run(settings, first, output.folders[first], settings.load)
        try:
            try:
                run.info, workload = await self._set_up()
            except Exception:
                output.release()
                raise
            run.prepared = workload.prepared
            run.load = run.load.for_samples(len(workload.samples))
            results = [await self._conduct(run, workload)]
            for mode in later:
                if results[-1].status == "failed":
                    break
                output.claim(mode)
                run = replace(run, mode=mode, folder=output.folders[mode])
                results.append(await self._conduct(run, workload))
            return results
        except asyncio.CancelledError:
            if (run.folder / run_folder.RESULT).exists():  # Only its scoring was cut short.
                say(f"{run.folder}: {_NOT_SCORED}")
            else:
                _report(run, run.interrupted())
            raise
        finally:
            await self._backend.close()

    async def _set_up(self) -> tuple[BackendInfo, Workload]:
        settings = self._settings
        say(f"Loading {settings.model}")
        starting = asyncio.create_task(self._backend.start())
        loading = asyncio.create_task(in_thread(lambda: load_tokenizer(settings.data.tokenizer)))
        try:
            # With a bad --model both fail, and the backend's account is the one that helps.
            if settings.data.tokenizer != settings.model:
                await asyncio.gather(starting, loading)
            info = await starting

            async def tokenize() -> Workload:
                tokenizer = await loading
                prepared = await in_thread(
                    lambda: settings.data.build(tokenizer, info.context_length, info.reserved_slots)
                )
                return Workload(prepared, tokenizer, settings)

            workload = await guarded(tokenize(), self._client.watch())
        finally:
            await cancel_all(starting, loading)
        say(str(length_statistics(workload.samples)))
        return info, workload

    async def _conduct(self, run: Run, workload: Workload) -> RunResult:
        if run.mode == "accuracy":
            write_samples(workload.samples, run.folder / run_folder.SAMPLES)
        try:
            await guarded(warm_up(self._client, workload), self._client.watch())
            if run.mode == "performance" and run.load.target_qps is None:
                log = await self._measure_self_sized(run, workload)
            else:
                log = await self._measure(run, workload)
            result = run.finished(log)
        except (BackendError, LoadGenError, LogError, OSError) as error:
            result = run.aborted(error)
        if run.mode == "accuracy" and result.status != "failed":
            return _report(run, *await _score(run, result))
        return _report(run, result)

    async def _measure_self_sized(self, run: Run, workload: Workload) -> DetailLog:
        if run.load.min_duration_ms:
            say("Probing the backend's speed, to size the run")
            probing = probe(self._client, workload, run.load, self._settings.max_concurrency)
            run.load = sized(run.load, await guarded(probing, self._client.watch()))
        log = await self._measure(run, workload)
        for _ in range(_MOST_REDOS):
            if log["result_min_duration_met"] or run.ledger.failed:
                break
            say(
                f"The run ended before the minimum of {run.load.min_duration_s:g} s. "
                f"Running it again, sized for its {achieved_qps(log):.4g} requests/s"
            )
            run.load = sized(run.load, achieved_qps(log))
            run.start_afresh()
            log = await self._measure(run, workload)
        return log

    async def _measure(self, run: Run, workload: Workload) -> DetailLog:
        total = len(workload.samples)
        planned = run.load.planned_queries(run.mode, total)
        label = f"{self._settings.scenario} {run.mode}"
        _announce(run, label, planned)
        (run.folder / run_folder.USER_CONF).write_text(run.load.as_user_conf(total))
        with run.ledger as ledger:
            async with start_loadgen(run.load, run.mode, total, run.folder) as loadgen:
                sut = Sut(
                    loadgen,
                    self._client,
                    workload,
                    ledger,
                    max_concurrency=self._settings.max_concurrency,
                    keep_text=run.mode == "accuracy",
                )
                await guarded(sut.serve(), show_progress(label, planned, ledger, self._client))
        log = read_detail_log(run.folder / run_folder.DETAIL_LOG)
        check_schedule(run.load, log)
        return log


def _announce(run: Run, label: str, planned: int) -> None:
    load = run.load
    pace = f" at {load.qps:g} a second, about {planned / load.qps:,.0f} s"
    say(f"{label}: {planned:,} requests{pace if load.scenario == 'Server' else ''}")
    least = EARLY_STOPPING_QUERIES[load.scenario]
    if run.mode == "performance" and planned < least:
        warn(f"that is too few for a valid run, which --min-queries {least} would give")


async def _score(run: Run, result: RunResult) -> tuple[RunResult, Score | None]:
    # The scorer works from the folder. Were we killed now, it must not hold a valid result.
    unscored = replace(result, status="invalid", reasons=[*result.reasons, _NOT_SCORED])
    unscored.save(run.folder / run_folder.RESULT)
    try:
        score = await in_thread(lambda: score_run(run.folder))
    except ScoringError as error:
        return replace(unscored, reasons=[*result.reasons, f"scoring failed: {error}"]), None
    reasons = result.reasons + score.problems
    scored = replace(result, accuracy=score.metrics, reasons=reasons)
    return replace(scored, status="invalid" if reasons else "valid"), score


def _report(run: Run, result: RunResult, score: Score | None = None) -> RunResult:
    result.save(run.folder / run_folder.RESULT)
    print_summary(result, run.folder, score)
    return result
