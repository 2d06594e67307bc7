"""How a run departs from its benchmark's definition."""

from collections.abc import Iterator

from dataset import Prepared
from harness.data import name_or_folder
from harness.load import EARLY_STOPPING_QUERIES, Mode
from harness.settings import Settings


def deviations(settings: Settings, mode: Mode, prepared: Prepared | None) -> list[str]:
    found = list(_of_the_work(settings, prepared))
    if settings.scenario not in settings.benchmark.scenarios:
        found.append(f"{settings.benchmark.name} has no {settings.scenario} scenario")
    if mode == "performance":
        found += _of_the_load(settings)
    return found


def accuracy_targets(settings: Settings, prepared: Prepared | None) -> dict[str, float]:
    """A target says nothing about another model, other data or other lengths."""
    return {} if any(_of_the_work(settings, prepared)) else settings.benchmark.accuracy_targets


def _of_the_work(settings: Settings, prepared: Prepared | None) -> Iterator[str]:
    benchmark, data = settings.benchmark, settings.data
    for what, used, defined in (
        ("the model is", settings.model, name_or_folder(benchmark.model)),
        ("the tokenizer is", data.tokenizer, settings.model),
        ("the sample count is", len(data.rows), benchmark.samples),
        ("max input tokens is", data.max_input_tokens, benchmark.max_input_tokens),
        ("max new tokens is", data.max_new_tokens, benchmark.max_new_tokens),
    ):
        if used != defined:
            yield f"{what} {used}, not {defined}"
    if not data.is_benchmarks_own:
        yield f"the data set is {data.path}, not {benchmark.dataset}"
    if data.prompt_column:
        yield f"prompts come from the column {data.prompt_column}"
    if data.reference_column:
        yield f"references come from the column {data.reference_column}"
    if settings.ignore_eos:
        yield "replies do not stop at the end-of-sequence token"
    if prepared and prepared.skipped:
        yield f"overlong prompts were skipped: {len(prepared.skipped):,}"
    if prepared and prepared.truncated:
        yield f"overlong prompts were truncated: {len(prepared.truncated):,}"


def _of_the_load(settings: Settings) -> Iterator[str]:
    """The rate is the runner's to choose, and so is a run longer than the minimum."""
    load, rules, defined_s = settings.load, settings.rules, settings.benchmark.min_duration_s
    if load.min_duration_ms < round(1000 * defined_s):
        yield f"the minimum duration is {load.min_duration_s:g} s, not {defined_s:g} s"
    least = rules.min_queries or EARLY_STOPPING_QUERIES[load.scenario]
    if load.min_queries < least:
        yield f"the minimum query count is {load.min_queries}, not {least}"
    if load.performance_samples and load.performance_samples < len(settings.data.rows):
        yield f"only the first {load.performance_samples} samples are timed"
    for name, used, defined in (
        ("TTFT", load.ttft_limit_ms, rules.ttft_limit_ms),
        ("TPOT", load.tpot_limit_ms, rules.tpot_limit_ms),
    ):
        if used and defined and used != defined:
            yield f"the {name} limit is {used:g} ms, not {defined:g} ms"
