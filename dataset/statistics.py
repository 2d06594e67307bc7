"""How long the prompts are."""

from collections.abc import Sequence
from dataclasses import dataclass

from dataset.samples import Sample


@dataclass(frozen=True, slots=True, kw_only=True)
class LengthStatistics:
    """In tokens, after templating. `str()` gives a line for the terminal."""

    count: int
    total: int
    min: int
    p50: int
    p90: int
    p99: int
    max: int

    @property
    def mean(self) -> float:
        return self.total / self.count

    def __str__(self) -> str:
        return (
            f"{self.count:,} sample{'' if self.count == 1 else 's'}, {self.total:,} prompt tokens: "
            f"mean {self.mean:,.1f}, min {self.min:,}, p50 {self.p50:,}, p90 {self.p90:,}, "
            f"p99 {self.p99:,}, max {self.max:,}"
        )


def length_statistics(samples: Sequence[Sample]) -> LengthStatistics:
    if not samples:
        raise ValueError("there are no samples to measure")
    lengths = sorted(len(sample.input_ids) for sample in samples)
    p50, p90, p99 = (lengths[len(lengths) * percent // 100] for percent in (50, 90, 99))
    return LengthStatistics(
        count=len(lengths),
        total=sum(lengths),
        min=lengths[0],
        p50=p50,
        p90=p90,
        p99=p99,
        max=lengths[-1],
    )
