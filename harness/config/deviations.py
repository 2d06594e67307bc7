"""List how a run departs from its benchmark's definition."""

import math
import re
from collections.abc import Iterator

from backends import BackendInfo
from dataset import Prepared
from harness.config.data import IGNORES_TOOLS, Data, name_or_folder
from harness.config.plan import RunPlan
from harness.load.loadgen_settings import FEWEST_QUERIES
from harness.results.engines import engines_in
from loadgen_harness.backend import DraftSetup
from loadgen_harness.findings import Finding
from loadgen_harness.result import SpeculationStats

_HEAD_METHODS = re.compile("eagle|mtp|nextn", re.IGNORECASE)
_UNDRAFTED_SHARE = 0.1


def deviations(
    plan: RunPlan, prepared: Prepared | None = None, info: BackendInfo | None = None
) -> Iterator[Finding]:
    benchmark, scenario = plan.benchmark, plan.spec.scenario
    yield from _of_the_model(plan)
    yield from _of_the_work(plan, prepared)
    if benchmark.official and benchmark.round not in benchmark.rounds:
        yield Finding("round", f"{benchmark.name} is not a benchmark of {benchmark.round}")
    if scenario not in benchmark.scenarios:
        then = f" in {benchmark.round}" if benchmark.official else ""
        yield Finding("scenario", f"{benchmark.name} has no {scenario} scenario{then}")
    if plan.mode == "performance" and not plan.load.is_short_audit:
        yield from (Finding("load", text) for text in _of_the_load(plan))
    elif (scorer := plan.data.scorer) != benchmark.accuracy.scorer:
        yield Finding("scorer", f"the scorer is {scorer}, not {benchmark.accuracy.scorer}")
    if info and info.speculative_steps and benchmark.restricts_speculation:
        yield from (Finding("speculation", text) for text in _of_speculation(plan, info))
    for setup in info.draft_setups if info else ():
        if setup.inexact:
            text = f"drafts are accepted without exact verification: {', '.join(setup.inexact)}"
            yield Finding("speculation", text)


def measured_speculation(
    plan: RunPlan, info: BackendInfo, stats: SpeculationStats, requests: int
) -> Iterator[Finding]:
    """List the deviations that only a run's counts show, since the server did not report them."""
    if not plan.benchmark.restricts_speculation:
        return
    if not info.speculative_steps:
        text = "the server speculates, and does not tell its number of steps"
        yield Finding("speculation", f"{text}. --speculative-steps declares it")
    elif contradiction := _contradiction(info, stats):
        yield Finding("speculation", contradiction)
    elif _is_unverified(plan, info) and stats.decode_steps and stats.acceptance_by_position:
        drafting, steps = stats.drafts_by_position[0], stats.decode_steps
        # A reply's last step may have no room to draft.
        if steps - drafting > requests + _UNDRAFTED_SHARE * steps:
            text = f"only {drafting / steps:.0%} of steps drafted, and a fixed head drafts in all"
            yield Finding("speculation", text)


def speculation_warnings(
    plan: RunPlan, info: BackendInfo, stats: SpeculationStats | None
) -> Iterator[Finding]:
    if stats and (contradiction := _contradiction(info, stats)):
        yield Finding("speculation", contradiction)
    if _is_unverified(plan, info):
        how = " (vLLM does with VLLM_SERVER_DEV_MODE=1)" if info.name == "vllm" else ""
        yield Finding(
            "speculation",
            f"the server does not report its draft head or how it accepts drafts{how}, so they "
            "are not checked against the rules",
        )


def _contradiction(info: BackendInfo, stats: SpeculationStats) -> str | None:
    """Describe how the server's counts contradict the steps that the user declared."""
    declared = info.settings.get("declared_speculative_steps")
    least = max(math.ceil(stats.tokens_per_step) - 1, len(stats.drafts_by_position))
    if not isinstance(declared, int) or least <= declared:
        return None
    return f"--speculative-steps declares {declared}, but the server's counts show {least} or more"


def _is_unverified(plan: RunPlan, info: BackendInfo) -> bool:
    """Whether the rules name a draft head, and a speculating server does not say which it has."""
    is_told = info.draft_setups or any("draft_head" in each for each in engines_in(info.settings))
    speculates = plan.serving.urls and info.speculative_steps
    return bool(speculates and plan.rules.speculation and not is_told)


def targets_apply(plan: RunPlan, prepared: Prepared | None) -> bool:
    """Whether the accuracy targets bind: not for other data, lengths, scorers or models.

    But MLPerf's models go by any name, and the target is the very test of such a copy.
    """
    is_other_model = not plan.benchmark.official and any(_of_the_model(plan))
    is_other_scorer = plan.data.scorer != plan.benchmark.accuracy.scorer
    return not (is_other_model or is_other_scorer or any(_of_the_work(plan, prepared)))


def _of_the_model(plan: RunPlan) -> Iterator[Finding]:
    benchmark, model, tokenizer = plan.benchmark, plan.model, plan.data.tokenizer
    defined = name_or_folder(benchmark.model)
    if model != defined and not benchmark.is_model(model):
        yield Finding("model", f"the model is {model}, not {defined}")
    is_official_one = benchmark.official and benchmark.is_model(tokenizer or "")
    is_for_an_alias = plan.serving.urls and tokenizer == defined
    if tokenizer not in (None, model) and not (is_official_one or is_for_an_alias):
        yield Finding("tokenizer", f"the tokenizer is {tokenizer}, not {model}")


def _of_the_work(plan: RunPlan, prepared: Prepared | None) -> Iterator[Finding]:
    yield from (Finding("data", text) for text in _of_the_data(plan.data))
    defined = plan.benchmark.sampling
    for name, used in plan.spec.sampling_options().items():
        if used != getattr(defined, name) and (plan.sampling.temperature or name == "temperature"):
            yield Finding("sampling", f"{name} is {used:g}, not {getattr(defined, name):g}")
    unused = prepared.unused_template_kwargs if prepared else ()
    own, given = plan.benchmark.chat_template_kwargs, plan.data.template_kwargs
    changed = [name for name in given if name not in own or given[name] != own[name]]
    if names := [name for name in changed if name not in unused]:
        yield Finding("chat_template", f"the chat template is given {', '.join(names)}")
    if prepared and prepared.ignores_tools:
        yield Finding("chat_template", IGNORES_TOOLS)
    if plan.spec.ignore_eos:
        yield Finding("ignore_eos", "replies do not stop at the end-of-sequence token")
    if prepared and prepared.skipped:
        yield Finding("overlong", f"overlong prompts were skipped: {len(prepared.skipped):,}")
    if prepared and prepared.truncated:
        yield Finding("overlong", f"overlong prompts were truncated: {len(prepared.truncated):,}")


def _of_the_data(data: Data) -> Iterator[str]:
    benchmark, source, file = data.benchmark, data.source, data.source.file
    for what, used, defined in (
        ("the sample count is", len(data.rows), benchmark.samples),
        ("max input tokens is", data.max_input_tokens, benchmark.max_input_tokens),
        ("max new tokens is", data.max_new_tokens, benchmark.max_new_tokens),
    ):
        if used != defined:
            yield f"{what} {used}, not {defined}"
    if not source.is_benchmarks_own:
        whose = "MLCommons' " if benchmark.official else ""
        yield f"the data set is {source.name}, not {whose}{benchmark.dataset}"
    if source.skipped_rows:
        yield f"the data starts at row {source.skipped_rows + 1}, not 1"
    if file and file.prompt_column:
        yield f"prompts come from the column {file.prompt_column}"
    if file and file.reference_column:
        yield f"references come from the column {file.reference_column}"


def _of_the_load(plan: RunPlan) -> Iterator[str]:
    """Any rate, and a run longer than the minimum, are within the rules."""
    load, rules, defined_s = plan.load, plan.rules, plan.benchmark.min_duration_s
    if load.min_duration_ms < round(1000 * defined_s):
        yield f"the minimum duration is {load.min_duration_s:g} s, not {defined_s:g} s"
    least = rules.min_queries or FEWEST_QUERIES[load.scenario]
    if load.min_queries < least:
        yield f"the minimum query count is {load.min_queries}, not {least}"
    if load.performance_samples and load.performance_samples < len(plan.data.rows):
        yield f"only the first {load.performance_samples} samples are timed"
    for name, used, defined in (
        ("TTFT", load.ttft_limit_ms, rules.ttft_limit_ms),
        ("TPOT", load.tpot_limit_ms, rules.tpot_limit_ms),
    ):
        if used and defined and used != defined:
            yield f"the {name} limit is {used:g} ms, not {defined:g} ms"


def _of_speculation(plan: RunPlan, info: BackendInfo) -> Iterator[str]:
    benchmark, allowed = plan.benchmark, plan.rules.speculation
    if allowed is None:
        then = f" in {benchmark.round}" if benchmark.official else ""
        yield f"speculative decoding is not allowed in {benchmark.name} {plan.spec.scenario}{then}"
        return
    engines = engines_in(info.settings)
    if info.speculative_steps != allowed.steps:
        yield f"the number of speculative steps is {info.speculative_steps}, not {allowed.steps}"
    elif any(engine.get("speculative_steps", allowed.steps) is None for engine in engines):
        yield (
            "the engine drafts fewer tokens in a larger batch, "
            f"which --speculative-steps {allowed.steps} stops"
        )
    for head in dict.fromkeys(engine.get("draft_head") for engine in engines):
        if head and _model_name(str(head)) != _model_name(allowed.head):
            yield f"the draft head is {head}, not {allowed.head}"
    for setup in info.draft_setups:
        yield from _of_the_drafts(setup, allowed.head, benchmark.model)


def _of_the_drafts(setup: DraftSetup, allowed_head: str, model: str) -> Iterator[str]:
    if not _HEAD_METHODS.search(setup.method):
        yield f"the draft method is {setup.method}, not EAGLE or MTP with {allowed_head}"
    elif _model_name(setup.head or model) != _model_name(allowed_head):
        head = setup.head or "the served model's own"
        yield f"the draft head is {head}, not {allowed_head}"
    if setup.top_k > 1:
        yield f"the drafts' top-k is {setup.top_k}, not 1"
    if setup.adaptive:
        yield f"the number of speculative steps varies: {', '.join(setup.adaptive)}"
    if setup.head_changes:
        yield f"the draft head is altered: {', '.join(setup.head_changes)}"


def _model_name(source: str) -> str:
    """Return the last part of a Hugging Face name, of a folder, or of a folder in its cache."""
    return re.split("/|--", source.partition("/snapshots/")[0].rstrip("/"))[-1].lower()
