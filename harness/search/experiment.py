"""`sweep --vary` and `--repeats`: a sweep of every combination in every repeat."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from backends import BackendInfo
from harness.config.backend import BackendMaker
from harness.config.plan import announce
from harness.config.variants import check_effect, combine, read_varied
from harness.execution.bench import open_traffic
from harness.execution.fingerprint import SPEED, check_same, fingerprint
from harness.report.experiment_page import experiment_text
from harness.report.writing import report_after_run
from harness.results.engines import engines_in
from harness.search.baselines import (
    PlannedVariant,
    choose_baselines,
    pairing_warnings,
    peers,
    without_speculation,
)
from harness.search.gains import sum_up
from harness.search.lossless import GreedyReplies, check_lossless, collect_replies, greedy_requests
from harness.search.running_backend import RunningBackend, restart_keys
from harness.search.series import Started
from harness.search.sweep import is_measured, run_sweep
from harness.tasks import run_interruptibly
from loadgen_harness.config import write_config
from loadgen_harness.console import counted, say, show, warn
from loadgen_harness.errors import Error, SaveError, SetupError, saving
from loadgen_harness.experiment import Experiment
from loadgen_harness.findings import OF_THE_DATA, Finding
from loadgen_harness.folder import (
    LOCK,
    REPLIES,
    OutputDir,
    find_repeats,
    locked,
    read_experiment,
    repeat_folder,
)
from loadgen_harness.series import Sweep
from loadgen_harness.spec import SweepSpec
from loadgen_harness.stored import read_json, write_json

_LOSSLESS_PROMPTS = 32
_RESUME = "The same command with --resume continues from the last saved run."


def run_experiment(spec: SweepSpec, make_backend: BackendMaker) -> tuple[bool, Path]:
    """Return whether every run is valid and nothing is lossy, and the experiment's folder."""
    if spec.resume and spec.output_dir is None:
        raise SetupError("--resume needs the --output-dir of the first command.")
    varied = read_varied(spec)
    variants = [PlannedVariant.of(each) for each in combine(spec, varied)]
    plans = [planned.plan.run for planned in variants]
    check_effect(varied, plans)
    announce(plans)
    path = spec.output_dir
    resuming = bool(spec.resume and path and (path / Experiment.FILE).is_file())
    label = f"{plans[0].benchmark.name}-experiment"
    output = OutputDir(path, label, ["performance"], resuming=resuming, marker=Experiment.FILE)
    folder = output.path
    with locked(folder, LOCK):
        try:
            record = _open_record(spec, variants, folder)
            runner = _Runner(spec, variants, record, folder, RunningBackend(make_backend, folder))
            run_interruptibly(runner.run())
        finally:
            (folder / LOCK).unlink(missing_ok=True)
            if not (folder / Experiment.FILE).stat().st_size:
                output.release()
    return record.status == "valid", folder


def _open_record(spec: SweepSpec, variants: Sequence[PlannedVariant], folder: Path) -> Experiment:
    plan, now = variants[0].plan.run, [planned.record for planned in variants]
    values = {name: [each.values[name] for each in now] for name in now[0].values}
    listed = [f"{name}={','.join(dict.fromkeys(texts))}" for name, texts in values.items()]
    work = {"--vary": " ".join(listed) or None, "--lossless-prompts": spec.lossless_prompts}
    if (folder / Experiment.FILE).stat().st_size:
        record = read_experiment(folder)
        check_same(folder, record.work, work)
        for planned, earlier in zip(variants, record.variants, strict=True):
            check_same(folder, earlier.work, planned.record.work)
            planned.record = earlier
        say(f"Resuming {folder}")
    else:
        record = Experiment(
            benchmark=plan.benchmark.name,
            scenario=spec.scenario,
            backend="",
            model="",
            work=work,
            variants=now,
        )
    # At an arrival rate, throughput follows that rate whatever the backend does.
    is_paced = all(not planned.plan.spec.users for planned in variants)
    record.metric = "latency_ms_p50" if is_paced else "tokens_per_s"
    record.repeats = max(record.repeats, spec.repeats or 1)
    record.status, record.title = "interrupted", spec.title or record.title
    return record


@dataclass(slots=True)
class _Runner:
    spec: SweepSpec
    variants: Sequence[PlannedVariant]
    record: Experiment
    folder: Path
    backend: RunningBackend
    has_begun: bool = False

    async def run(self) -> None:
        """Go through the combinations forwards and backwards in turn.

        So a steady drift cancels, and the last backend of a repeat is the first of the next.
        """
        order, repeats, is_finished = self._grouped_by_backend(), self.record.repeats, False
        levels = counted(len(set(self.spec.concurrency)), "level")
        say(f"Experiment: {counted(len(order), 'variant')}, {counted(repeats, 'repeat')}, {levels}")
        try:
            for repeat in range(1, repeats + 1):
                for planned in order:
                    await self._visit(planned, repeat)
                order.reverse()
            for planned in order:  # Only now may it be known that a server's replies are needed.
                await self._visit(planned, None)
            is_finished = True
        finally:
            try:
                await self.backend.close()
            finally:
                if self.has_begun or (is_finished and self.record.order):
                    self._finish(is_finished)

    def _grouped_by_backend(self) -> list[PlannedVariant]:
        keys = {planned: restart_keys(planned.plan) for planned in self.variants}
        seen = [key for both in keys.values() for key in both]
        return sorted(self.variants, key=lambda planned: tuple(map(seen.index, keys[planned])))

    async def _visit(self, planned: PlannedVariant, repeat: int | None) -> None:
        """Do what is still missing of a combination. If it fails, the others go on."""
        folder = repeat_folder(self.folder / planned.record.name, repeat) if repeat else None
        folder = None if folder is None or self._is_done(planned, folder) else folder
        if planned.failure or not (folder or self._needs_replies(planned)):
            return
        try:
            if folder:
                say("\n" + planned.labelled(f"repeat {repeat} of {self.record.repeats}"))
            session = await self.backend.session_for(planned.plan)
            plan = replace(planned.plan, run=session.adopt(planned.plan.run))
            started = Started(session, await open_traffic(session, plan))
            if folder and not await self._sweep(planned, started, folder):
                return await self.backend.close()  # It may have died.
            if self._needs_replies(planned):
                await self._check_replies(planned, started)
        except Error as error:
            if isinstance(error, SaveError) or not (self.has_begun or self.record.order):
                raise
            planned.failure = str(error)
            warn(planned.labelled(f"{error}\nThe experiment goes on without it"))
            await self.backend.close()

    def _sweeps_of(self, planned: PlannedVariant) -> dict[Path, Sweep]:
        folders = find_repeats(self.folder / planned.record.name).values()
        return {each: read_json(each / Sweep.FILE, Sweep) for each in folders}

    def _is_done(self, planned: PlannedVariant, folder: Path) -> bool:
        sweep = self._sweeps_of(planned).get(folder)
        done = {point.concurrency for point in sweep.points if is_measured(point)} if sweep else ()
        return all(level in done for level in self.spec.concurrency)

    async def _sweep(self, planned: PlannedVariant, started: Started, folder: Path) -> bool:
        """Run one sweep, and return whether it did not fail."""
        record, variant, info = self.record, planned.record, started.session.info
        now = fingerprint(SPEED, started.session.adopt(planned.plan.run), info)
        for earlier in list(self._sweeps_of(planned).values())[:1]:
            check_same(folder, earlier.work, {k: v for k, v in now.items() if v is not None})
        variant.speculates = bool(variant.speculates or info.speculative_steps)
        variant.prompt_lookup = _looks_up(info)
        record.backend, record.model = record.backend or info.name, record.model or info.model
        if not self.has_begun:
            self._begin()
        title = ", ".join(filter(None, (record.title, variant.label, folder.name)))
        spec = replace(planned.combination.spec, output_dir=folder, resume=True, title=title)
        record.order.append(folder.relative_to(self.folder).as_posix())
        self._save()
        sweep = (await run_sweep(spec, planned.plan, started)).record
        variant.speculates |= any((each.tokens_per_step or 0) > 1 for each in sweep.points)
        self._save()
        return sweep.status != "failed"

    def _begin(self) -> None:
        self.has_begun = True
        self._save()
        pinned = self.variants[0].plan.run.pinned(self.spec)
        if self.variants[0].combination.keys & {"url", "dataset", "benchmark"}:
            # What the first combination pins does not hold for the others.
            pinned = replace(pinned, url=self.spec.url, dataset=self.spec.dataset)
        write_config(pinned, self.folder, replace=self.spec.resume)

    def _save(self) -> None:
        with saving(_RESUME):
            write_json(self.record, self.folder / Experiment.FILE)

    def _needs_replies(self, planned: PlannedVariant) -> bool:
        own = planned.record.speculates
        if self.spec.lossless_prompts == 0 or own is None or self._replies_file(planned).exists():
            return False
        others = {
            each.record.speculates for each in peers(planned, self.variants) if not each.failure
        }
        is_slow_to_start = bool(planned.plan.run.spec.launch or not planned.plan.run.serving.urls)
        return (not own) in others or (is_slow_to_start and None in others)

    def _replies_file(self, planned: PlannedVariant) -> Path:
        return self.folder / planned.record.name / REPLIES

    async def _check_replies(self, planned: PlannedVariant, started: Started) -> None:
        """Collect a combination's replies, and judge each pair that they complete."""
        session, most = started.session, planned.plan.spec.requests or _LOSSLESS_PROMPTS
        count = self.spec.lossless_prompts or min(most, _LOSSLESS_PROMPTS)
        requests = greedy_requests(started.traffic, count)
        say(f"Collecting greedy replies to {counted(len(requests), 'prompt')}, untimed")
        own = await collect_replies(session, requests, self.spec.concurrency)

        def replies_of(each: PlannedVariant) -> GreedyReplies | None:
            if each is planned:
                return own
            file = self._replies_file(each)
            return read_json(file, GreedyReplies) if file.exists() else None

        for each in self.variants:
            base = without_speculation(each, self.variants)
            if not base or planned not in (each, base):
                continue
            if (ours := replies_of(each)) and (theirs := replies_of(base)):
                check = await check_lossless(session, requests, ours, theirs, base.record.name)
                each.record.lossless = check
                say(each.labelled(check.summary))
        self._save()
        with saving(_RESUME):
            write_json(own, self._replies_file(planned))

    def _finish(self, is_finished: bool) -> None:
        record = self.record
        sweeps = {planned.record.name: self._sweeps_of(planned) for planned in self.variants}
        choose_baselines(self.variants)
        sum_up(record, self.folder, sweeps)
        record.reasons, record.warnings = [], []
        for planned in self.variants:
            for path, sweep in sweeps[planned.record.name].items():
                where = planned.labelled(f"{path.name.replace('-', ' ')} ")
                record.reasons += [each.prefixed(where) for each in sweep.reasons]
                record.warnings += [
                    each if each.code in OF_THE_DATA else each.prefixed(planned.labelled(""))
                    for each in sweep.warnings
                ]
            if planned.failure:
                record.reasons.append(Finding("aborted", planned.labelled(planned.failure)))
            if (check := planned.record.lossless) and check.verdict == "lossy":
                record.reasons.append(Finding("lossy", planned.labelled(check.summary)))
        of_pairs = pairing_warnings(self.spec, self.variants, sweeps)
        record.warnings = list(dict.fromkeys([*of_pairs, *record.warnings]))
        statuses = {sweep.status for own in sweeps.values() for sweep in own.values()}
        if is_finished:
            is_failed = "failed" in statuses or any(planned.failure for planned in self.variants)
            record.status = "failed" if is_failed else "invalid" if record.reasons else "valid"
        show(experiment_text(record, self.folder))
        self._save()
        report_after_run(self.folder)
        if record.status in ("interrupted", "failed"):
            say(f"The same command with --resume --output-dir {self.folder} continues from here.")


def _looks_up(info: BackendInfo) -> bool | None:
    """Tell whether our engine uses prompt lookup, locally or behind `serve`. None for another."""
    engines = engines_in(info.settings)
    told = [each["prompt_lookup"] for each in engines if "prompt_lookup" in each]
    return any(told) if told else None
