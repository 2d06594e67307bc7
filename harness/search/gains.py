"""Sum up an experiment's sweeps: means over the repeats, ratios, and the best variant."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from statistics import fmean, geometric_mean

from harness.compare.ratios import THROUGHPUT, speed_ratios
from harness.compare.repeats import mean_interval, pooled
from harness.results.stored_run import StoredRun, open_run
from harness.search.sweep import is_measured
from loadgen_harness.experiment import (
    BestVariant,
    Experiment,
    MeanOfRepeats,
    RatioToBaseline,
    Variant,
    VariantLevel,
)
from loadgen_harness.result import RunResult, SpeculationStats
from loadgen_harness.series import Sweep

Sweeps = Mapping[str, Mapping[Path, Sweep]]
"""By a variant's name: its repeats' records, by folder."""
_Runs = Mapping[str, StoredRun]
"""One variant's runs at one level, by the name of the repeat."""

_TIMES = {
    f"{name} {rank}": f"{name.lower()}_ms_{rank}"
    for name, rank in (("TTFT", "p50"), ("TTFT", "p99"), ("TPOT", "p50"), ("Latency", "p50"))
}
_RATIOS = {THROUGHPUT: "tokens_per_s", **_TIMES}


def sum_up(record: Experiment, folder: Path, sweeps: Sweeps) -> None:
    """Fill in each variant's levels, where it pays, and the best at each level."""
    places: dict[int, dict[str, list[Path]]] = {}
    for name, repeats in sweeps.items():
        for path, sweep in repeats.items():
            for point in (each for each in sweep.points if is_measured(each) and each.tokens_per_s):
                own = places.setdefault(point.concurrency, {}).setdefault(name, [])
                own.append(path / point.folder)
    record.best = []
    for variant in record.variants:
        variant.levels = []
    for level, paths in sorted(places.items()):
        runs = {name: {p.parent.name: open_run(p) for p in own} for name, own in paths.items()}
        for variant in (each for each in record.variants if each.name in runs):
            base = runs.get(variant.baseline or "", {})
            variant.levels.append(_level(level, runs[variant.name], base, folder))
        record.best += _best(record, level, runs)
    for variant in record.variants:
        ratios = ((each.concurrency, each.ratios.get(record.metric)) for each in variant.levels)
        verdicts = {level: ratio.verdict for level, ratio in ratios if ratio}
        gains = max((level for level, v in verdicts.items() if v == "better"), default=0)
        losses = (level for level, v in verdicts.items() if v == "worse" and level > gains)
        variant.pays_up_to, variant.loses_from = gains or None, min(losses, default=None)


def _level(concurrency: int, runs: _Runs, base: _Runs, folder: Path) -> VariantLevel:
    results = [run.result for run in runs.values()]
    figures = list(map(_figures, results))
    columns = {name: [each[name] or 0 for each in figures] for name in figures[0]}
    drafting = [each.speculation for each in results if each.speculation]
    return VariantLevel(
        concurrency=concurrency,
        runs=[run.folder.relative_to(folder).as_posix() for run in runs.values()],
        over_limit=sum(each.status == "invalid" for each in results),
        figures={
            name: MeanOfRepeats(geometric_mean(values), mean_interval(values))
            for name, values in columns.items()
            if min(values) > 0
        },
        ratios=_ratios(runs, base),
        tokens_per_step=fmean(each.tokens_per_step for each in drafting) if drafting else None,
        acceptance_by_position=list(_acceptance(drafting)),
    )


def _figures(result: RunResult) -> dict[str, float | None]:
    rates = {name: getattr(result, name) for name in ("tokens_per_s", "tokens_per_s_per_user")}
    times = {key: key.rpartition("_") for key in _TIMES.values()}
    return rates | {k: getattr(getattr(result, t[0]), t[2], None) for k, t in times.items()}


def _acceptance(repeats: Sequence[SpeculationStats]) -> Iterator[float]:
    rows = (zip(s.acceptance_by_position, s.drafts_by_position, strict=True) for s in repeats)
    for position in zip_longest(*rows, fillvalue=(0.0, 0)):
        yield fmean([rate for rate, _ in position], [drafts for _, drafts in position])


def _ratios(runs: _Runs, base: _Runs) -> dict[str, RatioToBaseline]:
    """Pair the runs of each repeat, which ran close in time, so that drift cancels."""
    pairs = [list(speed_ratios(run, base[name])) for name, run in runs.items() if name in base]
    return {
        _RATIOS[metric.name]: RatioToBaseline(
            ratio=metric.ratio,
            interval=metric.interval,
            repeats=len(pairs),
            verdict=metric.verdict,
            reason=metric.why_unclear if metric.verdict else None,
        )
        for metric in pooled(pairs)
        if metric.name in _RATIOS and metric.ratio
    }


def _best(record: Experiment, level: int, runs: Mapping[str, _Runs]) -> Iterator[BestVariant]:
    """Choose among the variants that are not lossy, and within the limits if any is."""
    metric, sign = record.metric, 1 if record.metric == "tokens_per_s" else -1

    def rank(variant: Variant) -> tuple[bool, float]:
        own = variant.levels[-1]
        ratio = own.ratios.get(metric)
        is_clear = ratio and ratio.verdict in ("better", "worse")
        # Without a clear gain the baseline stays, since it comes first.
        return not own.over_limit, sign * (ratio.ratio if ratio and is_clear else 1)

    for base in (each for each in record.variants if each.name in runs):
        others = [
            each
            for each in record.variants
            if each.baseline == base.name and each.name in runs and metric in each.levels[-1].ratios
        ]
        if not others:
            continue
        sound = [each for each in others if not each.lossless or each.lossless.verdict != "lossy"]
        best, as_good = max([base, *sound], key=rank), []
        for each in (base, *sound):
            if each is not best and rank(each)[0] == rank(best)[0]:
                lead = _ratios(runs[best.name], runs[each.name]).get(metric)
                as_good += [each.name] if not lead or lead.verdict != "better" else []
        yield BestVariant(baseline=base.name, concurrency=level, variant=best.name, as_good=as_good)
