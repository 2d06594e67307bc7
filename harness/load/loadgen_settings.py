"""LoadGen's settings and limits, and the queries and arrival times that it makes of them."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from loadgen_harness.benchmarks import ComplianceTest
from loadgen_harness.result import Mode

FEWEST_QUERIES = {"Offline": 1, "Server": 459, "SingleStream": 64}
"""The fewest queries that LoadGen accepts as evidence, when none is over a limit."""
MOST_QUERIES = 20_000_000
"""LoadGen builds every query in memory before it starts."""
MIN_REPLY_TOKENS = 2
WHY_TWO_TOKENS = "LoadGen times the tokens after the first, and rejects a shorter reply"


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadGenSettings:
    scenario: str
    """LoadGen's name for it: Interactive is Server here."""
    model_key: str
    target_qps: float | None
    """Server's arrival rate. Elsewhere the expected rate, and None until a probe has found it."""
    min_duration_ms: int
    min_queries: int
    performance_samples: int | None
    ttft_limit_ms: float | None
    tpot_limit_ms: float | None
    qsl_rng_seed: int
    sample_index_rng_seed: int
    schedule_rng_seed: int
    audit: ComplianceTest | None = None
    """Makes it a compliance run."""
    latency_limit_ms: float | None = None
    times_whole_replies: bool = False
    """Whether LoadGen is told of no tokens, and limits only the whole latency."""

    @property
    def is_short_audit(self) -> bool:
        """Whether a compliance test sets its own size, and is free of LoadGen's rules."""
        return self.audit is not None and not self.audit.is_full_run

    @property
    def min_duration_s(self) -> float:
        return self.min_duration_ms / 1000

    @property
    def qps(self) -> float:
        return self.target_qps or 1.0

    def samples_in_use(self, mode: Mode, total: int) -> int:
        return total if mode == "accuracy" else min(self.performance_samples or total, total)

    def audited(self, rules: ComplianceTest) -> "LoadGenSettings":
        if rules.is_full_run:
            return replace(self, audit=rules)
        return replace(self, audit=rules, min_duration_ms=0, min_queries=rules.min_queries)

    def for_samples(self, total: int) -> "LoadGenSettings":
        """Ask for a whole pass in Offline. It makes one anyway, but the official checker looks."""
        one_pass = self.samples_in_use("performance", total)
        if self.audit and self.audit.issue_unique:
            # Asked for more samples than there are, LoadGen would log an error.
            return self.audited(replace(self.audit, min_queries=one_pass))
        if self.is_short_audit or self.scenario != "Offline":
            return self
        return replace(self, min_queries=max(self.min_queries, one_pass))

    def planned_queries(self, mode: Mode, total: int) -> int:
        """Count the queries that LoadGen will issue. SingleStream may add more to fill the time."""
        size = self.samples_in_use(mode, total)
        if mode == "accuracy":
            return size
        if self.is_short_audit:
            return self.min_queries
        if self.scenario == "SingleStream":
            wanted = max(self.min_queries, int(2 * self.min_duration_s * self.qps)) + 1
        elif self.scenario == "Offline":
            wanted = max(self.min_queries, int(1.1 * self.min_duration_s * self.qps))
        else:
            wanted = max(self.min_queries, self._arrivals_to_fill_duration())
        return math.ceil(wanted / size) * size

    def _arrivals_to_fill_duration(self) -> int:
        offsets = enumerate(poisson_offsets_ns(self.schedule_rng_seed, self.qps), 1)
        return next(count for count, offset in offsets if offset >= self.min_duration_ms * 10**6)

    def as_user_conf(self, total_samples: int) -> str:
        """Write the load for any program that uses LoadGen's own reader of user.conf."""
        values: dict[str, float] = {
            "use_token_latencies": int(not self.times_whole_replies),
            "sample_concatenate_permutation": 1,
            "performance_sample_count_override": self.samples_in_use("performance", total_samples),
            "min_duration": self.min_duration_ms,
            "min_query_count": self.min_queries,
        }
        if self.target_qps and self.scenario == "SingleStream":
            values["target_latency"] = 1000 / self.target_qps
        elif self.target_qps:
            values["target_qps"] = self.target_qps
        if self.ttft_limit_ms and self.tpot_limit_ms:
            values["ttft_latency"] = math.ceil(self.ttft_limit_ms)
            values["tpot_latency"] = math.ceil(self.tpot_limit_ms)
        if self.latency_limit_ms:
            values["target_latency"] = self.latency_limit_ms
        lines = (f"{self.model_key}.{self.scenario}.{k} = {v}\n" for k, v in values.items())
        return "# The settings of this run. Limits are rounded up to whole ms.\n" + "".join(lines)


def poisson_offsets_ns(seed: int, qps: float) -> Iterator[int]:
    """Reproduce LoadGen's Server arrivals, which its Python API does not give.

    They are C++'s `exponential_distribution` over `mt19937`.
    """
    rng = _mt19937(seed)
    offset = 0
    while True:
        yield offset
        uniform = rng.getrandbits(64) / 2**64
        offset += int(-math.log(1.0 - uniform) / qps * 1e9)


def _mt19937(seed: int) -> random.Random:
    """Seed Python's generator as C++ seeds the same one."""
    state = [seed & 0xFFFFFFFF]
    for position in range(1, 624):
        state.append((1812433253 * (state[-1] ^ state[-1] >> 30) + position) & 0xFFFFFFFF)
    rng = random.Random()
    rng.setstate((3, (*state, len(state)), None))
    return rng
