"""The schema of `experiment.json`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from loadgen_harness.series import SeriesRecord

DivergenceKind = Literal["fault", "unexplained", "near tie"]
"""From the gravest to the mildest."""
LosslessVerdict = Literal["identical", "near ties", "lossy", "undecided", "not checked"]


@dataclass(frozen=True, slots=True)
class MeanOfRepeats:
    mean: float
    """The geometric mean, so that the ratio of two means is the mean of the ratios."""
    interval: tuple[float, float] | None


@dataclass(frozen=True, slots=True, kw_only=True)
class RatioToBaseline:
    ratio: float
    interval: tuple[float, float] | None
    repeats: int
    """How many pairs of runs it comes from. With one, the interval is from within the runs."""
    verdict: Literal["better", "worse", "no clear difference"] | None
    reason: str | None
    """Why there is no clear difference."""


@dataclass(frozen=True, slots=True, kw_only=True)
class VariantLevel:
    concurrency: int
    runs: list[str]
    """The folders of the repeats that measured it, relative to the experiment's."""
    over_limit: int
    """How many of them missed a limit."""
    figures: dict[str, MeanOfRepeats]
    ratios: dict[str, RatioToBaseline]
    tokens_per_step: float | None
    acceptance_by_position: list[float]


@dataclass(frozen=True, slots=True, kw_only=True)
class Divergence:
    """Where a greedy reply first differs from the baseline's."""

    sample: int
    position: int | None
    """The number of equal tokens before it. None if the replies were compared as text."""
    kind: DivergenceKind
    gap: float | None = None
    """The difference of the two tokens' logprobs, or a lower bound on it."""
    detail: str
    context: str
    expected: str
    got: str


@dataclass(frozen=True, slots=True, kw_only=True)
class LosslessCheck:
    baseline: str
    verdict: LosslessVerdict
    summary: str
    replies: int = 0
    tokens: int = 0
    """Those found equal. What follows a divergence cannot be compared."""
    tolerance: float | None = None
    divergences: list[Divergence] = field(default_factory=list)


@dataclass(kw_only=True)
class Variant:
    """One combination of the varied values."""

    name: str
    """Its folder, which holds a sweep for each repeat. It is "." if nothing is varied."""
    label: str
    values: dict[str, str]
    work: dict[str, Any]
    speculates: bool | None = None
    """None until its backend has started."""
    prompt_lookup: bool | None = None
    baseline: str | None = None
    levels: list[VariantLevel] = field(default_factory=list)
    pays_up_to: int | None = None
    """The highest concurrency at which it is clearly better than its baseline."""
    loses_from: int | None = None
    """The lowest concurrency above that at which it is clearly worse."""
    lossless: LosslessCheck | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class BestVariant:
    """The best of a baseline and the variants that are compared with it, at one concurrency."""

    baseline: str
    concurrency: int
    variant: str
    as_good: list[str]
    """The others that it does not clearly beat."""


@dataclass(kw_only=True)
class Experiment(SeriesRecord):
    FILE: ClassVar[str] = "experiment.json"

    repeats: int = 1
    metric: str = "tokens_per_s"
    """The figure that decides. At a fixed arrival rate it is `latency_ms_p50`."""
    variants: list[Variant] = field(default_factory=list)
    best: list[BestVariant] = field(default_factory=list)
    order: list[str] = field(default_factory=list)
    """The sweeps' folders, in the order in which they ran."""

    def variant(self, name: str) -> Variant:
        return next(each for each in self.variants if each.name == name)

    @property
    def switches_speculation(self) -> bool:
        """Whether a variant that speculates has a baseline that does not."""
        return any(
            each.speculates and each.baseline and self.variant(each.baseline).speculates is False
            for each in self.variants
        )
