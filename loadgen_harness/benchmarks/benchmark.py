"""The definition of a benchmark. Field names are the keys of its TOML file."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated

from loadgen_harness.benchmarks.rounds import LATEST_ROUND

SCENARIOS = ("Offline", "Server", "Interactive", "SingleStream")
TARGET_METRICS = ("exact_match", "rouge1", "rouge2", "rougeL", "rougeLsum", "gsm8k", "mbxp")
LENGTH_METRICS = ("tokens_per_sample", "gen_len")
ERROR_RATES = ("wer",)
"""The scores of which lower is better."""
COMPLIANCE_TESTS = ("TEST01", "TEST06", "TEST07", "TEST09")
AUDIT_LOG_SEED = 720381539243781796
"""The seed with which LoadGen chooses the replies that a compliance run logs."""

_ALTERED = "tiny|random|dummy|distill|pruned|tuned"
"""Words that mark a different model. Any other word before a model's name counts as its owner."""
_PRECISION = r"(nv|mx)?fp\d+|bf16|int\d|w\d+a\d+|awq|gptq|quantized|dynamic|kv"


class _Valid:
    """What an error says that a value "must be", and the arguments of its `msgspec.Meta`."""

    def __init__(self, description: str, **constraints: object) -> None:
        self.description, self.constraints = description, constraints


_LARGEST = 2**63 - 1  # TOML's largest integer.
Count = Annotated[int, _Valid("a whole number, 1 or more", ge=1, le=_LARGEST)]
CountOrZero = Annotated[int, _Valid("a whole number, 0 or more", ge=0, le=_LARGEST)]
Positive = Annotated[float, _Valid("a number, above 0", gt=0, lt=2.0**64)]
PositiveOrZero = Annotated[float, _Valid("a number, 0 or more", ge=0, lt=2.0**64)]
Fraction = Annotated[float, _Valid("a number, above 0 and at most 1", gt=0, le=1)]
Percent = Annotated[float, _Valid("a number, 0 or more and at most 100", ge=0, le=100)]
Switch = Annotated[bool, _Valid("true or false")]
Penalty = Annotated[float, _Valid("a number, from -2 to 2", ge=-2, le=2)]
Scalar = Annotated[bool | int | float | str, _Valid("true, false, a number or text in quotes")]
RawText = Annotated[str, _Valid("some text in quotes", pattern=r"\A(?=\s*\S)[^\0]*\Z")]
Text = Annotated[RawText, "is stripped of outer whitespace"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Columns:
    """Column names to try, in order. With none given, the common names are tried."""

    input_ids: tuple[Text, ...] = ()
    prompt: tuple[Text, ...] = ()
    reference: tuple[Text, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    temperature: PositiveOrZero = 0.0
    top_k: CountOrZero = 0
    top_p: Fraction = 1.0
    presence_penalty: Penalty = 0.0
    min_new_tokens: CountOrZero = 0
    stop_sequences: Mapping[str, tuple[CountOrZero, ...]] = field(default_factory=dict)
    """The token ids that end a reply, by subset."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Agentic:
    """A replay of recorded conversations, which `samples` then counts."""

    salt: Switch = True
    """Whether the system prompt is marked with its pass and its conversation, to limit sharing."""
    delays: Switch = True
    """Whether each turn waits for its row's `delay_seconds`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SpeculationRule:
    """The only speculative decoding setup that a scenario allows."""

    head: Text
    steps: Count


@dataclass(frozen=True, slots=True, kw_only=True)
class ScenarioAccuracy:
    """The data and the reference scores of a scenario that is scored on its own set."""

    dataset: Text
    samples: Count
    reference: Mapping[str, Percent]


@dataclass(frozen=True, slots=True, kw_only=True)
class ScenarioRules:
    """Limits apply at the 99th percentile. None leaves a setting to the harness."""

    ttft_limit_ms: Positive | None = None
    tpot_limit_ms: Positive | None = None
    latency_limit_ms: Positive | None = None
    """A limit on the whole reply, in place of those on TTFT and TPOT."""
    target_qps: Positive | None = None
    min_queries: Count | None = None
    speculation: SpeculationRule | None = None
    accuracy: ScenarioAccuracy | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Bounds:
    """An inclusive range."""

    least: PositiveOrZero | None = None
    most: Positive | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Accuracy:
    reference: Mapping[str, Percent] = field(default_factory=dict)
    """The reference implementation's scores, by metric."""
    target_fraction: Fraction = 0.99
    length: Mapping[str, Bounds] = field(default_factory=dict)
    scorer: Text = "auto"
    dataset: Text | None = None
    """With `samples` and `max_new_tokens`, overrides the benchmark's own in accuracy runs."""
    samples: Count | None = None
    max_new_tokens: Count | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ComplianceTest:
    min_queries: Count = 100
    logged_samples: Count = 100
    issue_unique: Switch = False
    dataset: Text | None = None
    samples: Count | None = None
    min_score: Percent | None = None
    """TEST07: the lowest passing exact match."""
    min_output_tokens: PositiveOrZero | None = None
    """TEST09: bounds on the mean length of a reply."""
    max_output_tokens: Positive | None = None
    is_full_run: bool = False
    """True for TEST01, which repeats the performance run. It is not a key of the file."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Benchmark:
    name: Text
    description: Annotated[str, _Valid("text in quotes")] = ""
    rounds: tuple[Text, ...] = ()
    """The MLPerf rounds that include it. Empty if it is not official."""
    round: str = LATEST_ROUND
    """The round whose rules apply. It is chosen on loading, and is not a key of the file."""
    reference_client: Switch = False
    """Whether it is a benchmark that MLPerf runs only with its Endpoints client."""
    edge: Switch = False
    model: Text
    eos_token_ids: tuple[CountOrZero, ...] = ()
    """The EOS token ids, for checking logs without the tokenizer."""
    loadgen_key: Text
    """The model key in user.conf."""
    dataset: Text
    """An absolute path, the name of a bundled set, or a file to look for if it has a source."""
    dataset_source: Text | None = None
    """The command or the address for downloading the file."""
    samples: Count
    columns: Columns = Columns()
    prompt_format: RawText | None = None
    """Text around the prompt, with `{column}` filled in from the row."""
    chat_template: Switch = True
    chat_template_kwargs: Mapping[str, Scalar] = field(default_factory=dict)
    agentic: Agentic | None = None
    max_input_tokens: Count
    max_new_tokens: Count
    min_duration_s: PositiveOrZero
    sampling: Sampling
    scenarios: Mapping[str, ScenarioRules]
    required_scenarios: tuple[tuple[Text, ...], ...] = ()
    """A submission needs one scenario of each group."""
    accuracy: Accuracy
    compliance: Mapping[str, ComplianceTest] = field(default_factory=dict)

    @property
    def official(self) -> bool:
        return bool(self.rounds) or self.reference_client

    @property
    def restricts_speculation(self) -> bool:
        """Whether speculative decoding is a deviation wherever a scenario does not allow it."""
        if self.reference_client:  # Its rules allow the listed drafters at any depth.
            return False
        return self.official or any(rules.speculation for rules in self.scenarios.values())

    @property
    def times_whole_replies(self) -> bool:
        """Whether LoadGen times no tokens, so that the score is in samples a second."""
        return any(rules.latency_limit_ms for rules in self.scenarios.values())

    @property
    def accuracy_targets(self) -> dict[str, float]:
        """The lowest passing value of each metric."""
        accuracy = self.accuracy
        # Bounds are inclusive, so float noise in the product must not lift one above a score.
        return {
            name: round(score * accuracy.target_fraction, 9)
            for name, score in accuracy.reference.items()
            if name not in ERROR_RATES
        } | {name: band.least for name, band in accuracy.length.items() if band.least}

    @property
    def accuracy_ceilings(self) -> dict[str, float]:
        """The highest passing value of each metric."""
        accuracy = self.accuracy
        return {
            name: round(score / accuracy.target_fraction, 9)
            for name, score in accuracy.reference.items()
            if name in ERROR_RATES
        } | {name: band.most for name, band in accuracy.length.items() if band.most}

    def is_model(self, name_or_folder: str) -> bool:
        """Tell by its name whether this is the model. MLPerf allows any copy, quantized too."""
        if not self.official:
            return name_or_folder == self.model
        last = name_or_folder.partition("/snapshots/")[0].rstrip("/").rpartition("/")[2]
        own = _letters(self.model.rpartition("/")[2])
        named = re.fullmatch(f"(.*){own}({_PRECISION})*", _letters(last))
        return named is not None and not re.search(_ALTERED, named[1])

    def for_scenario(self, name: str) -> "Benchmark":
        """Return a copy with a scenario's own accuracy data and targets, if it has any."""
        own = self.scenarios.get(name, ScenarioRules()).accuracy
        return replace(self, accuracy=replace(self.accuracy, **asdict(own))) if own else self

    def for_accuracy(self) -> "Benchmark":
        """Return a copy with the data and the output limit of an accuracy run."""
        return replace(
            self,
            dataset=self.accuracy.dataset or self.dataset,
            agentic=None if self.accuracy.dataset else self.agentic,
            samples=self.accuracy.samples or self.samples,
            max_new_tokens=self.accuracy.max_new_tokens or self.max_new_tokens,
        )

    def for_test(self, name: str) -> "Benchmark":
        """Return a copy with the data of a compliance test."""
        test = self.compliance.get(name, ComplianceTest())
        return replace(
            self, dataset=test.dataset or self.dataset, samples=test.samples or self.samples
        )


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
