"""`bench`: send the user's own workload, and judge it only by the user's own limits."""

import asyncio
import math
import os
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from backends import Backend, BackendError
from dataset.workloads.images import synthetic_images
from harness.config.backend import BackendMaker
from harness.config.bench import BenchPlan, resolve_bench
from harness.config.plan import announce
from harness.execution.bench_run import BenchRun
from harness.execution.execute import save_result, short_collections
from harness.execution.hosts.cluster import connect
from harness.execution.hosts.driver import ShardedRun
from harness.execution.progress import show_progress
from harness.execution.session import UNCOUNTED_MEDIA, Session, open_session
from harness.execution.telemetry import check_telemetry, record_telemetry
from harness.load.agentic import AgenticSut, AgenticTraffic
from harness.load.client import Client
from harness.load.conversations import ConversationSource
from harness.load.loadgen_settings import MIN_REPLY_TOKENS
from harness.load.reply_checks import ReplyChecks
from harness.load.shapes import choose_shape
from harness.load.sut import Sut
from harness.load.traffic import ConversationTraffic, SampleTraffic, Traffic
from harness.load.warmup import warm_up, with_other_prompt
from harness.load.workload import choose_form
from harness.results.request_log import RequestLog
from harness.tasks import guarded, in_thread, run_interruptibly
from loadgen_harness.config import write_config
from loadgen_harness.console import counted, say, warn
from loadgen_harness.errors import FileError, SetupError
from loadgen_harness.folder import RESPONSES, OutputDir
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
    """Fit the workload to the backend, and start the hosts that are to send it, if any."""
    if not plan.spec.ray_address:  # Otherwise each host checks its own part.
        check_room(session, plan.spec.users or 1)
    traffic = await fit_traffic(session, plan)
    if plan.spec.ray_address:
        await connect(session, plan, traffic)
    return traffic


async def fit_traffic(session: Session, plan: BenchPlan) -> Traffic:
    """Fit the workload to the backend, and check its lengths."""
    run, info, tokenizer = plan.run, session.info, session.tokenizer
    if (workload := plan.workload) is None:
        # A sweep's requests stay those of the releases in which LoadGen sent them.
        fewest = min(MIN_REPLY_TOKENS, run.data.max_new_tokens) if plan.sweep else 1
        samples = await session.workload(run, min_reply_tokens=fewest)
        return SampleTraffic(samples, run.load.samples_in_use("performance", len(samples.samples)))
    has_tokenizer = tokenizer is not None
    form = choose_form(
        info,
        has_tools=plan.is_agentic,
        has_media=workload.has_media,
        ids=has_tokenizer,
        messages=True,
        text=has_tokenizer,
    )
    budget = replace(session.budget(run.data), is_synthetic=plan.spec.input_len is not None)
    opening = in_thread(lambda: workload.open(tokenizer, budget, with_messages=form == "messages"))
    conversations = await guarded(opening, session.client.watch())
    say(conversations.summary)
    for finding in conversations.findings:
        warn(finding)
    if workload.has_media:
        say(UNCOUNTED_MEDIA)
    else:
        session.warn_of_unchecked_lengths(has_tokenizer)
    return (AgenticTraffic if plan.is_agentic else ConversationTraffic)(
        conversations,
        tokenizer,
        form,
        sampling=run.sampling,
        seed=plan.spec.seed,
        ignore_eos=plan.spec.ignore_eos,
        images=synthetic_images(plan.spec),
    )


def make_source(run: BenchRun) -> ConversationSource:
    """Make the load source that the run's spec asks for."""
    assert run.traffic is not None
    return choose_shape(
        run.bench.spec,
        traffic=run.traffic,
        length=run.bench.length(run.traffic.count),
        prefix_cache=run.plan.prefix_cache,
        most_in_flight=run.max_concurrency,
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


async def warm_up_for(client: Client, source: ConversationSource) -> None:
    first = source.traffic.request(0, 0, {}).request
    await warm_up(client, with_other_prompt(first) if source.prefix_cache else first)


def make_sut(
    source: ConversationSource,
    client: Client,
    log: RequestLog,
    checks: ReplyChecks,
    keep_response: Callable[[str], object],
) -> Sut:
    """An agentic replay gives `keep_response` each line of its responses file."""
    traffic = source.traffic
    kind: Callable[..., Sut] = Sut
    if isinstance(traffic, AgenticTraffic):
        kind = partial(AgenticSut, traffic, keep_response)
    return kind(source, client, None, log, checks=checks, max_concurrency=source.most_in_flight)


async def _send(session: Session, run: BenchRun) -> None:
    backend, client, spec = session.backend, session.client, run.bench.spec
    run.refused_fields = client.refused_fields
    run.source = source = make_source(run)
    await warm_up_for(client, source)
    length = source.length
    if not run.quiet:
        most = min(length.conversations, source.most_conversations())
        parts = [counted(int(most), "conversation")] if most < math.inf else []
        parts += [f"{length.duration_s:g} s"] if length.duration_s < math.inf else []
        after = f", after {length.start_s:g} s that are not measured" if length.start_s else ""
        say(f"Bench, {run.bench.load}: {' or '.join(parts)}{after}")
    try:
        async with AsyncExitStack() as stack:
            sender = await _prepare_sender(session, run, source, stack)
            run.telemetry = await stack.enter_async_context(record_telemetry(spec, backend))
            with short_collections(), run.log as log:
                label = run.folder.name if run.quiet else "Bench"
                progress = show_progress(label, source.expected_requests, log, client)
                await guarded(sender.serve(), progress)
        if run.shards and run.plan.prefix_cache:
            run.telemetry.stats = await run.shards.settled(backend, run.telemetry.stats)
    finally:
        if run.telemetry and source.conversations:
            run.backend_stats = run.telemetry.stats
            with suppress(FileError):  # Saving the result reports a full disk.
                run.telemetry.save(run.folder, source.clock.start)
        if run.shards:
            run.backend_stats = run.shards.with_client_cost(run.backend_stats)


async def _prepare_sender(
    session: Session, run: BenchRun, source: ConversationSource, stack: AsyncExitStack
) -> Sut | ShardedRun:
    """Make the first prompts, here or on each host."""
    path = run.folder / RESPONSES if run.bench.is_agentic else Path(os.devnull)
    keep_response = stack.enter_context(path.open("w", encoding="utf-8")).write
    if not run.bench.spec.ray_address:
        await stack.enter_async_context(source.prepared())
        return make_sut(source, session.client, run.log, run.reply_checks, keep_response)
    cluster = await connect(session, run.bench, source.traffic)
    run.shards = shards = ShardedRun(cluster, run.bench.spec, source, run.log, keep_response)
    run.reply_checks = shards.checks
    return await stack.enter_async_context(shards.prepared())
