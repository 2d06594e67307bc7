"""What a search and a sweep share: one folder, one started backend, and a record to resume from."""

import itertools
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from backends import Backend
from harness.config.bench import BenchPlan
from harness.config.plan import RunPlan
from harness.execution.bench import open_traffic
from harness.execution.fingerprint import SPEED, check_same, fingerprint
from harness.execution.run import Run
from harness.execution.session import Session, open_session
from harness.load.traffic import SampleTraffic, Traffic
from harness.load.workload import Workload
from harness.report.series_page import series_text
from harness.report.writing import report_after_run
from loadgen_harness.config import write_config
from loadgen_harness.console import say, show
from loadgen_harness.errors import SetupError, saving
from loadgen_harness.folder import LOCK, OutputDir, locked, read_series
from loadgen_harness.series import Peak, Sweep
from loadgen_harness.spec import PeakSpec, RunSpec, SweepSpec
from loadgen_harness.stored import write_json

R = TypeVar("R", Peak, Sweep)


@dataclass(frozen=True, slots=True)
class Started:
    """A backend that outlives the series, and the workload fitted to it."""

    session: Session
    traffic: Traffic


@dataclass(frozen=True, slots=True)
class Series(Generic[R]):
    session: Session
    plan: RunPlan
    traffic: Traffic
    folder: Path
    record: R

    @property
    def workload(self) -> Workload:
        """The samples of a search, which LoadGen sends."""
        assert isinstance(self.traffic, SampleTraffic)
        return self.traffic.workload

    def claim(self, name: str, spec: RunSpec | SweepSpec) -> Path:
        """Make a folder for a run that `spec` would repeat. An earlier attempt keeps its own."""
        names = (name if n == 1 else f"{name}-attempt-{n}" for n in itertools.count(1))
        folder = next(self.folder / each for each in names if not (self.folder / each).exists())
        OutputDir(folder, name, ["performance"])
        write_config(self.plan.pinned(spec), folder)
        return folder

    def new_run(self, name: str, plan: RunPlan, spec: RunSpec) -> Run:
        load, info = plan.load.for_samples(len(self.workload.samples)), self.session.info
        return Run(plan, self.claim(name, spec), load, info, self.workload, quiet=True)

    def save(self) -> None:
        with saving("The same command with --resume continues from the last saved run."):
            write_json(self.record, self.folder / self.record.FILE)


def with_earlier_drafts(kind: type[R], spec: PeakSpec | SweepSpec, plan: RunPlan) -> RunPlan:
    """Resume with a chain of drafts a series that began before the engine's default was a tree."""
    folder = spec.output_dir
    if not (spec.resume and folder and plan.serving.backend == "local") or plan.spec.draft_tree:
        return plan
    is_saved = (folder / kind.FILE).is_file() and (folder / kind.FILE).stat().st_size
    if is_saved and "backend's draft_tree" not in read_series(folder).work:
        return plan.with_spec(draft_tree=0)
    return plan


@asynccontextmanager
async def open_series(
    kind: type[R],
    spec: PeakSpec | SweepSpec,
    plan: RunPlan,
    backend: Backend | Started,
    bench: BenchPlan | None = None,
    **fields: Any,
) -> AsyncIterator[Series[R]]:
    """Start or resume a series, and save and report it however the block ends.

    `bench` is a sweep's highest level. `fields` are those that a new record of this kind needs.
    An experiment gives a backend that it has started, and prints its own summary.
    """
    path = spec.output_dir
    if spec.resume and path is None:
        raise SetupError("--resume needs the --output-dir of the first command.")
    resuming = bool(spec.resume and path and (path / kind.FILE).is_file())
    label = f"{plan.benchmark.name}-{kind.__name__}"
    output = OutputDir(path, label, ["performance"], resuming=resuming, marker=kind.FILE)
    folder = output.path
    async with AsyncExitStack() as stack:
        try:
            stack.enter_context(locked(folder, LOCK))
            stack.callback((folder / LOCK).unlink, missing_ok=True)
            earlier = read_series(folder) if (folder / kind.FILE).stat().st_size else None
            if isinstance(backend, Started):
                session = backend.session
            else:
                session = await stack.enter_async_context(open_session(plan, backend, folder))
            plan = session.adopt(plan).with_spec(resume=False)
            if isinstance(backend, Started):
                traffic = backend.traffic
            elif bench:
                traffic = await open_traffic(session, replace(bench, run=plan))
            else:
                traffic = SampleTraffic(await session.workload(plan))
        except BaseException:
            await stack.aclose()
            output.release()
            raise
        info, samples = (
            session.info,
            traffic.workload if isinstance(traffic, SampleTraffic) else None,
        )
        work = fingerprint(SPEED, plan, info, samples, bench)
        if isinstance(earlier, kind):
            check_same(folder, earlier.work, work)
            say(f"Resuming {folder}")
            record = earlier
        else:
            fields |= {"benchmark": plan.benchmark.name, "backend": info.name, "model": info.model}
            record = kind(scenario=spec.scenario, work=work, **fields)
        record.status, record.reasons = "interrupted", []
        record.title = spec.title or record.title
        series = Series(session, plan, traffic, folder, record)
        series.save()
        write_config(plan.pinned(spec), folder, replace=resuming)
        try:
            yield series
        finally:
            if is_alone := not isinstance(backend, Started):
                show(series_text(record, folder))
            series.save()
            report_after_run(folder)
            if is_alone and record.status in ("interrupted", "failed"):
                say(f"The same command with --resume --output-dir {folder} continues from here.")
