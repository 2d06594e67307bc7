"""The work that every contestant is given, and what is measured of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from dataset import LengthBudget, Row, build_samples, load_tokenizer, read_rows, resolve_dataset
from loadgen_harness.benchmarks import DEFAULT_BENCHMARK, load_benchmark
from mtp_engine import Engine, EngineConfig, SamplingParams

BENCHMARK = load_benchmark(DEFAULT_BENCHMARK)
GREEDY = SamplingParams(max_new_tokens=BENCHMARK.max_new_tokens)
_SPEC_BENCH = {
    "translation": "Translation",
    "summarization": "Summarization",
    "qa": "Question answering",
    "math_reasoning": "Mathematical reasoning",
    "rag": "Retrieval-augmented generation",
}
"""Its tasks by category. Every other category is one of MT-Bench's."""
_SPEC_BENCH_TOKENS = 4096  # enough for its longest prompts


class WorkItem(NamedTuple):
    prompt: list[int]
    new_tokens: int
    """The length of our greedy reply. A peer whose reply differs generates as many tokens."""
    is_forced: bool = False
    """Whether the length is imposed, so that our engine also ignores end-of-sequence."""

    @property
    def params(self) -> SamplingParams:
        forced = SamplingParams(max_new_tokens=self.new_tokens, ignore_eos=True)
        return forced if self.is_forced else GREEDY


class Timing(NamedTuple):
    """One request, served alone."""

    first_token_s: float
    decode_s: float
    new_tokens: int


@dataclass(frozen=True)
class SingleStream:
    timings: Sequence[Timing]

    @property
    def ttft_ms(self) -> float:
        return 1000 * fmean(timing.first_token_s for timing in self.timings)

    @property
    def decode_rate(self) -> float:
        """Tokens a second after the first."""
        return sum(t.new_tokens - 1 for t in self.timings) / sum(t.decode_s for t in self.timings)

    @property
    def overall_rate(self) -> float:
        """Tokens a second, prefill included, as LoadGen counts them."""
        seconds = sum(t.first_token_s + t.decode_s for t in self.timings)
        return sum(t.new_tokens for t in self.timings) / seconds


def load_prompts(dataset: str, column: str | None, count: int) -> list[list[int]]:
    """Load prompts at even steps through the file, which may be sorted by subject."""
    return _tokenize(read_rows(resolve_dataset(dataset), prompt_column=column), count)


def load_tasks(
    dataset: str, column: str | None, count: int, by_task: bool
) -> dict[str, list[list[int]]]:
    """Load `count` prompts of the whole file, or of each task of Spec-Bench's question.jsonl."""
    if not by_task:
        return {dataset: load_prompts(dataset, column, count)}
    file = resolve_dataset(dataset)
    tasks: dict[str, list[Row]] = {}
    for row in read_rows(file, prompt_column=column, reference_column="category"):
        tasks.setdefault(_SPEC_BENCH.get(str(row.reference), "MT-Bench"), []).append(row)
    return {name: _tokenize(rows, count, _SPEC_BENCH_TOKENS) for name, rows in tasks.items()}


def _tokenize(rows: Sequence[Row], count: int, most_tokens: int = 0) -> list[list[int]]:
    rows = rows[:: max(len(rows) // count, 1)][:count]
    budget = LengthBudget(most_tokens or BENCHMARK.max_input_tokens, BENCHMARK.max_new_tokens)
    samples = build_samples(rows, load_tokenizer(BENCHMARK.model), budget).samples
    return [list(sample.input_ids) for sample in samples]


def make_jobs(
    prompts: list[list[int]], model: str = BENCHMARK.model, **options: Any
) -> list[WorkItem]:
    with Engine(model, EngineConfig(runner="cpu", **options)) as engine:
        ends = engine.generate(prompts, GREEDY)
    return [WorkItem(prompt, len(end.token_ids)) for prompt, end in zip(prompts, ends, strict=True)]
