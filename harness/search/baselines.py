"""Choose the variant that each variant of an experiment is compared with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

from harness.config.bench import BenchPlan
from harness.config.variants import Combination
from harness.execution.fingerprint import SUBMISSION, fingerprint
from harness.search.gains import Sweeps
from harness.search.sweep import resolve_sweep
from loadgen_harness.experiment import Variant
from loadgen_harness.findings import Finding
from loadgen_harness.spec import EngineSpec, SweepSpec

_ENGINE_KEYS = {each.name for each in fields(EngineSpec)}


@dataclass(slots=True, eq=False)
class PlannedVariant:
    """A combination of values, with its plan and its part of `experiment.json`."""

    combination: Combination
    plan: BenchPlan
    record: Variant
    failure: str | None = None

    @classmethod
    def of(cls, each: Combination) -> "PlannedVariant":
        plan = resolve_sweep(each.spec)
        work = fingerprint(SUBMISSION, plan.run, bench=plan)
        record = Variant(name=each.name, label=each.label, values=each.values, work=work)
        return cls(each, plan, record)

    def labelled(self, text: str) -> str:
        return f"{self.record.label}: {text}" if self.record.label else text


def peers(one: PlannedVariant, variants: Sequence[PlannedVariant]) -> list[PlannedVariant]:
    """List the variants that may differ from one only in speculation, nearest first."""
    flags = {each: one.combination.differences(each.combination) for each in variants}
    found = (each for each in variants if all(f.may_switch_speculation for f in flags[each]))
    return sorted((each for each in found if each is not one), key=lambda each: len(flags[each]))


def without_speculation(
    one: PlannedVariant, variants: Sequence[PlannedVariant]
) -> PlannedVariant | None:
    """For a variant that speculates, find the nearest that does not."""
    plain = (each for each in peers(one, variants) if each.record.speculates is False)
    return next(plain, None) if one.record.speculates else None


def choose_baselines(variants: Sequence[PlannedVariant]) -> None:
    """Compare with no speculation where that is varied, and else with the first flag's first."""
    bases = {each: without_speculation(each, variants) for each in variants}
    if not any(bases.values()):
        firsts: dict[tuple[int, ...], PlannedVariant] = {}
        bases = {each: firsts.setdefault(each.combination.choice[1:], each) for each in variants}
    for each, base in bases.items():
        each.record.baseline = base.record.name if base and base is not each else None


def pairing_warnings(
    spec: SweepSpec, variants: Sequence[PlannedVariant], sweeps: Sweeps
) -> Iterator[Finding]:
    """Warn of ratios that measure more, or less, than the user varied."""
    keys, by_name = variants[0].combination.keys, {each.record.name: each for each in variants}
    chose_lookup = spec.prompt_lookup is not None or "prompt_lookup" in keys
    for each in variants:
        own, check = each.record, each.record.lossless
        if (base := by_name.get(own.baseline or "")) is None:
            continue
        if {own.prompt_lookup, base.record.prompt_lookup} == {True, False} and not chose_lookup:
            text = (
                f"prompt lookup is {'on' if own.prompt_lookup else 'off'}, unlike in the "
                "baseline, so its effect is part of the ratios. Give the engine "
                "--no-prompt-lookup to leave it out"
            )
            yield Finding("prompt_lookup", each.labelled(text))
        works = [[s.work for s in sweeps[one.record.name].values()] for one in (each, base)]
        differences = each.combination.differences(base.combination)
        is_engine = all(flag.key in _ENGINE_KEYS for flag in differences)
        if is_engine and all(works) and works[0][0] == works[1][0]:
            text = "the engine ran with the baseline's settings, so the ratios are noise"
            yield Finding("no_effect", each.labelled(text))
        if check and check.verdict in ("undecided", "not checked"):
            yield Finding(
                "lossless_unproven", each.labelled(f"not shown lossless: {check.summary}")
            )
    if "speculative_steps" in keys and all(each.record.speculates for each in variants):
        yield Finding(
            "lossless_unproven",
            "every variant speculates, so neither the gain from it nor its losslessness is "
            "known. Add 0 to --vary speculative-steps",
        )
