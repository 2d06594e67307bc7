"""The definition of a benchmark. Field names are the keys of its TOML file."""

from collections.abc import Mapping
from dataclasses import dataclass, field

SCENARIOS = ("Offline", "Server", "Interactive", "SingleStream")
TARGET_METRICS = ("exact_match", "rouge1", "rouge2", "rougeL", "rougeLsum")


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class ScenarioRules:
    """Limits apply at the 99th percentile. None leaves a setting to the harness."""

    ttft_limit_ms: float | None = None
    tpot_limit_ms: float | None = None
    target_qps: float | None = None
    min_queries: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Accuracy:
    reference: Mapping[str, float] = field(default_factory=dict)
    """What the reference implementation scores, by metric, from 0 to 100."""
    target_fraction: float = 0.99


@dataclass(frozen=True, slots=True, kw_only=True)
class Benchmark:
    name: str
    model: str
    loadgen_key: str
    """The model key in user.conf."""
    dataset: str
    """An absolute path, or the name of a bundled set."""
    samples: int
    max_input_tokens: int
    max_new_tokens: int
    min_duration_s: float
    sampling: Sampling
    scenarios: Mapping[str, ScenarioRules]
    accuracy: Accuracy

    @property
    def accuracy_targets(self) -> dict[str, float]:
        """The lowest passing score of each metric."""
        fraction = self.accuracy.target_fraction
        # Bounds are inclusive, so float noise in the product must not lift one above a score.
        return {name: round(score * fraction, 9) for name, score in self.accuracy.reference.items()}
