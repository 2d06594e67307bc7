"""`bench`: send the user's own workload, and judge it only by the user's own limits."""

import asyncio
import math
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from backends import Backend, BackendError
from harness.config.backend import BackendMaker
from harness.config.bench import BenchPlan, resolve_bench
from harness.config.plan import announce
from harness.execution.bench_run import BenchRun
from harness.execution.execute import save_result, short_collections
from harness.execution.progress import show_progress
from harness.execution.session import Session, open_session
from harness.execution.telemetry import check_telemetry, record_telemetry
from harness.load.agentic import AgenticSut, AgenticTraffic
from harness.load.conversations import ConversationSource
from harness.load.loadgen_settings import MIN_REPLY_TOKENS
from harness.load.shapes import OpenLoop, Replay, Users
from harness.load.sut import Sut
from harness.load.traffic import ConversationTraffic, SampleTraffic, Traffic
from harness.load.warmup import warm_up, with_other_prompt
from harness.load.workload import choose_form
from harness.tasks import guarded, in_thread, run_interruptibly
from loadgen_harness.config import write_config
from loadgen_harness.console import counted, say, warn
from loadgen_harness.errors import FileError, SetupError
from loadgen_harness.folder import OutputDir
from loadgen_harness.result import RunResult
from loadgen_harness.spec import BenchSpec


def bench(spec: BenchSpec, make_backend: BackendMaker) -> tuple[bool, Path]:
    """Return whether the run is valid, and its folder."""
    plan = resolve_bench(spec)
    check_telemetry(spec)
    announce([plan.run])
    result, folder = run_interruptibly(_bench(plan, make_backend(plan.run)))
    return result.status == "valid", folder


async def _bench(plan: BenchPlan, backend: Backend) -> tuple[RunResult, Path]:
    output = OutputDir(plan.spec.output_dir, "bench", ["performance"])
    async with AsyncExitStack() as stack:
        try:
            session = await stack.enter_async_context(open_session(plan.run, backend, output.path))
            check_room(session, plan.spec.users or 1)
            plan = replace(plan, run=session.adopt(plan.run))
            traffic = await open_traffic(session, plan)
        except Exception:
            output.release()
            raise
        except asyncio.CancelledError:
            unstarted = BenchRun.of(plan, output.path)
            save_result(unstarted, unstarted.interrupted())
            raise
        write_config(plan.run.pinned(plan.spec), output.path)
        run = BenchRun.of(plan, output.path, session.info, traffic)
        return await execute_bench(session, run), output.path


def check_room(session: Session, concurrency: int) -> None:
    if concurrency > (most := session.info.max_concurrency or concurrency):
        raise SetupError(
            f"the backend can have only {most:,} requests in flight. Lower --concurrency, "
            "or for a server raise the hard limit on open files."
        )


async def open_traffic(session: Session, plan: BenchPlan) -> Traffic:
    """Fit the workload to the backend, and check its lengths."""
    run, info, tokenizer = plan.run, session.info, session.tokenizer
    if (workload := plan.workload) is None:
        # A sweep's requests stay those of the releases in which LoadGen sent them.
        fewest = min(MIN_REPLY_TOKENS, run.data.max_new_tokens) if plan.sweep else 1
        samples = await session.workload(run, min_reply_tokens=fewest)
        return SampleTraffic(samples, run.load.samples_in_use("performance", len(samples.samples)))
    has_tokenizer = tokenizer is not None
    form = choose_form(
        info, has_tools=plan.is_agentic, ids=has_tokenizer, messages=True, text=has_tokenizer
    )
    budget = replace(session.budget(run.data), is_synthetic=plan.spec.input_len is not None)
    opening = in_thread(lambda: workload.open(tokenizer, budget, with_messages=form == "messages"))
    conversations = await guarded(opening, session.client.watch())
    say(conversations.summary)
    for finding in conversations.findings:
        warn(finding)
    session.warn_of_unchecked_lengths(has_tokenizer)
    return (AgenticTraffic if plan.is_agentic else ConversationTraffic)(
        conversations,
        tokenizer,
        form,
        sampling=run.sampling,
        seed=plan.spec.seed,
        ignore_eos=plan.spec.ignore_eos,
    )


def make_source(run: BenchRun) -> ConversationSource:
    """Make the load source that the run's spec asks for."""
    spec, traffic = run.bench.spec, run.traffic
    assert traffic is not None
    shared: dict[str, Any] = {
        "traffic": traffic,
        "length": run.bench.length(traffic.count),
        "prefix_cache": run.plan.prefix_cache,
        "most_in_flight": run.max_concurrency,
    }
    if spec.users:
        return Users(concurrency=spec.users, ramp_s=spec.ramp, **shared)
    if spec.request_rate is None:
        return Replay(speedup=spec.speedup or 1.0, **shared)
    return OpenLoop(
        rate=spec.request_rate,
        burstiness=spec.burstiness or 1.0,
        ramp_s=spec.ramp,
        seed=spec.seed,
        **shared,
    )


async def execute_bench(session: Session, run: BenchRun) -> RunResult:
    """Send the load and save the result. If cancelled, save a partial one."""
    try:
        await _send(session, run)
        result = run.judged()
    except (BackendError, OSError) as error:
        result = run.aborted(error)
    except asyncio.CancelledError:
        save_result(run, run.interrupted())
        raise
    return save_result(run, result)


def _sut_for(run: BenchRun) -> Callable[..., Sut]:
    traffic = run.traffic
    return partial(AgenticSut, traffic, run.folder) if isinstance(traffic, AgenticTraffic) else Sut


async def _send(session: Session, run: BenchRun) -> None:
    backend, client = session.backend, session.client
    run.refused_fields = client.refused_fields
    run.source = source = make_source(run)
    first = source.traffic.request(0, 0, {}).request
    await warm_up(client, with_other_prompt(first) if source.prefix_cache else first)
    length = source.length
    if not run.quiet:
        most = min(length.conversations, source.most_conversations())
        parts = [counted(int(most), "conversation")] if most < math.inf else []
        parts += [f"{length.duration_s:g} s"] if length.duration_s < math.inf else []
        after = f", after {length.start_s:g} s that are not measured" if length.start_s else ""
        say(f"Bench, {run.bench.load}: {' or '.join(parts)}{after}")
    try:
        async with source.prepared(), record_telemetry(run.bench.spec, backend) as run.telemetry:
            with short_collections(), run.log as log:
                sut = _sut_for(run)(
                    source,
                    client,
                    None,
                    log,
                    checks=run.reply_checks,
                    max_concurrency=run.max_concurrency,
                )
                label = run.folder.name if run.quiet else "Bench"
                progress = show_progress(label, source.expected_requests, log, client)
                await guarded(sut.serve(), progress)
    finally:
        if run.telemetry and source.conversations:
            run.backend_stats = run.telemetry.stats
            with suppress(FileError):  # Saving the result reports a full disk.
                run.telemetry.save(run.folder, source.clock.start)
