"""Plan a submission's runs, decide which to keep, resume or repeat, and execute the missing."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backends import Backend
from harness.config.data import Data, resolve_data
from harness.config.plan import RunPlan, resolve
from harness.execution.execute import execute_run
from harness.execution.fingerprint import SUBMISSION, differences, fingerprint
from harness.execution.session import Session, open_session
from harness.results.engines import DEFAULT_PRECISION, engines_in, precision
from harness.submit.briefing import RATE_SCENARIOS, estimate_time, total_time
from harness.submit.saved import REPLACED, FolderState, SubmissionRun, read_run
from harness.submit.submission import Submission
from loadgen_harness.benchmarks import SCENARIOS, Benchmark
from loadgen_harness.console import say
from loadgen_harness.errors import Error, FileError, SetupError
from loadgen_harness.folder import RESUME, SUBMIT
from loadgen_harness.mlperf_files import ACCURACY_LOG, DETAIL_LOG
from loadgen_harness.result import MODES
from loadgen_harness.spec import DataSpec, RunSpec, SubmitSpec
from loadgen_harness.stored import read_json, write_json
from submission_checker.case import is_waived
from submission_checker.catalog import allowed_scenarios


@dataclass(frozen=True, slots=True)
class PlannedRun:
    plan: RunPlan
    folder: Path


def choose_scenarios(submission: Submission, asked: Sequence[str]) -> list[str]:
    """Choose the scenarios asked for, and the first of each required group that they miss."""
    benchmark, division = submission.benchmark, submission.paths.division
    allowed = allowed_scenarios(benchmark, division)
    for name in (name for name in asked if name not in allowed):
        raise SetupError(
            f"{benchmark.name} has no {name} scenario in {benchmark.round}. "
            f"It has {', '.join(allowed)}."
        )
    chosen = set(asked)
    if not (asked and is_waived(benchmark, division)):
        chosen |= {group[0] for group in benchmark.required_scenarios if not chosen & {*group}}
    return [name for name in SCENARIOS if name in chosen]


def plan_runs(
    spec: SubmitSpec, submission: Submission, scenarios: Sequence[str], runs: Path
) -> tuple[list[PlannedRun], list[str]]:
    """Return the runs, and what keeps any of them from starting."""
    planned_runs, problems = [], []
    known: list[Data] = []

    def read_once(spec: DataSpec, benchmark: Benchmark) -> Data:
        if not any(data.benchmark == benchmark for data in known):
            known.append(resolve_data(spec, benchmark))
        return next(data for data in known if data.benchmark == benchmark)

    waived = is_waived(submission.benchmark, submission.paths.division)
    for scenario in scenarios:
        for kind in (*MODES, *([] if waived else submission.benchmark.compliance)):
            try:
                plan = resolve(_run_spec(spec, scenario, kind, scenarios), read_once)
                planned_runs.append(PlannedRun(plan, runs / scenario / kind))
            except SetupError as error:
                problems.append(str(error))
    # One backend serves all the runs, so it may not speculate if any scenario forbids that.
    if any(planned.plan.spec.speculative_steps == 0 for planned in planned_runs):
        planned_runs = [
            PlannedRun(planned.plan.with_spec(speculative_steps=0), planned.folder)
            for planned in planned_runs
        ]
    return planned_runs, list(dict.fromkeys(problems))


def _run_spec(spec: SubmitSpec, scenario: str, kind: str, scenarios: Sequence[str]) -> RunSpec:
    """Derive one run's spec. A load flag goes only to the runs that it is meant for."""
    has_rate, any_rate = (
        scenario in RATE_SCENARIOS,
        any(name in RATE_SCENARIOS for name in scenarios),
    )
    is_timed = kind in ("performance", "TEST01")
    applies = {
        ("scorer",): kind in ("accuracy", "TEST07"),
        ("target_qps",): has_rate or (is_timed and not any_rate),
        ("ttft_limit_ms", "tpot_limit_ms"): kind != "accuracy" and (has_rate or not any_rate),
        ("min_duration", "min_queries"): is_timed,
    }
    return spec.run(
        scenario=scenario,
        mode="accuracy" if kind == "accuracy" else "performance",
        compliance=None if kind in MODES else kind,
        resume=False,
        **{key: None for keys, does in applies.items() if not does for key in keys},
    )


def state_of(planned: PlannedRun, *, retry_invalid: bool) -> FolderState:
    try:
        earlier = read_json(planned.folder / SUBMIT, dict[str, Any])
    except FileError:
        return FolderState()
    if changed := differences(earlier, fingerprint(SUBMISSION, planned.plan)):
        return FolderState(why_again=f"a change of {', '.join(changed)}")
    with suppress(Error):
        if (run := read_run(planned.folder)).result.is_finished:
            if not all((run.folder / name).is_file() for name in (DETAIL_LOG, ACCURACY_LOG)):
                return FolderState(why_again="its logs are gone")
            if retry_invalid and run.result.status == "invalid" and not run.lacks_scores:
                return FolderState(why_again="it was invalid")
            return FolderState(kept=run)
    if (planned.folder / RESUME).exists():
        return FolderState(resumes=True)
    return FolderState(why_again="it did not finish")


def _claim_folder(planned: PlannedRun) -> None:
    """Claim a run's folder. An earlier run in it is moved aside, never deleted."""
    folder = planned.folder
    if folder.exists():
        places = (folder.parent / REPLACED / f"{folder.name}-{n}" for n in itertools.count(1))
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(exist_ok=True)
        folder.rename(place)
    write_json(fingerprint(SUBMISSION, planned.plan), folder / SUBMIT)


async def execute_missing(
    planned_runs: Sequence[PlannedRun],
    states: Sequence[FolderState],
    backend: Backend,
    folder: Path,
) -> bool:
    """Execute the runs that are not kept. Return False at a failed one, as the rest would fail."""
    finished = [state.kept for state in states if state.kept]
    every = [planned.plan for planned in planned_runs]
    left = [
        (planned, state)
        for planned, state in zip(planned_runs, states, strict=True)
        if not state.kept
    ]
    async with open_session(every[0], backend, folder) as session:
        _check_same_model(session, finished)
        plans = [
            session.adopt(planned.plan).with_spec(resume=state.resumes) for planned, state in left
        ]
        # A prompt that is too long for the last run is found before the first.
        workloads = [await session.workload(plan) for plan in plans]
        for index, (planned, state) in enumerate(left):
            time = total_time(
                [estimate_time(later.plan, every, finished) for later, _ in left[index:]]
            )
            say(f"\nRun {index + 1} of {len(left)}: {planned.plan.label}. Time left: {time}")
            if not state.resumes:
                _claim_folder(planned)
            await execute_run(session, plans[index], workloads[index], planned.folder)
            if not (run := read_run(planned.folder)).result.is_finished:
                return False
            finished.append(run)
    return True


def _check_same_model(session: Session, kept: Sequence[SubmissionRun]) -> None:
    """Refuse another server that has taken the address of the kept runs."""
    info = session.info
    now = _served(info.model, info.name, precision(engines_in(info.settings)))
    for run in kept:
        if (then := _served(run.result.model, run.result.backend, run.precision)) != now:
            raise SetupError(
                f"{run.folder} is a run of {then}, and now it would be {now}. "
                "Start that server again, or choose another --runs-dir."
            )


def _served(model: str, backend: str, precision: str) -> str:
    return f"{model} on {backend}" + ("" if precision == DEFAULT_PRECISION else f" ({precision})")
