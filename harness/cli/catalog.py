"""`benchmarks`: list them, or show all that one demands."""

import argparse
from collections.abc import Iterator, Sequence

from loadgen_harness import arguments
from loadgen_harness.benchmarks import (
    ROUNDS,
    Benchmark,
    ComplianceTest,
    ScenarioRules,
    bundled_benchmarks,
    load_benchmark,
)
from loadgen_harness.console import show
from loadgen_harness.errors import Exit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", nargs="?", type=arguments.name, metavar="NAME|FILE.toml")
    parser.add_argument(
        "--round", choices=list(ROUNDS), help="the MLPerf round (default: the benchmark's newest)"
    )


def run(args: argparse.Namespace) -> Exit:
    if args.benchmark:
        benchmark = load_benchmark(args.benchmark, args.round)
        title = ": ".join(filter(None, (benchmark.name, benchmark.description)))
        rows = [*_of_the_data(benchmark), *_of_the_runs(benchmark), *_of_accuracy(benchmark)]
        rows += [(name, _test(test)) for name, test in benchmark.compliance.items()]
        show(f"{title}\n\n{_columns(rows)}")
    else:
        listed = [("NAME", "ROUNDS", "SAMPLES", "TASK")] + [
            (each.name, _rounds(each) or "-", f"{each.samples:,}", each.description)
            for each in sorted(bundled_benchmarks(), key=lambda each: each.reference_client)
            if args.round is None or args.round in each.rounds or not each.rounds
        ]
        show(f"{_columns(listed)}\n\n`loadgen-harness benchmarks NAME` shows one in full.")
    return Exit.VALID


def _rounds(benchmark: Benchmark) -> str:
    return " ".join(benchmark.rounds) or ("Endpoints" if benchmark.reference_client else "")


def _of_the_data(benchmark: Benchmark) -> Iterator[tuple[str, str]]:
    if benchmark.reference_client:
        yield "Rounds", f"{_rounds(benchmark)}; only MLPerf's Endpoints client makes official runs"
    elif benchmark.official:
        shown = "shown for" if benchmark.round in benchmark.rounds else "not in"
        yield "Rounds", f"{' '.join(benchmark.rounds)} ({shown} {benchmark.round})"
    else:
        yield "Rounds", "none: it is not an MLPerf benchmark"
    yield "Model", benchmark.model
    yield "user.conf key", benchmark.loadgen_key
    yield "Data set", _work(benchmark)
    if benchmark.for_accuracy() != benchmark:
        yield "  for accuracy", _work(benchmark.for_accuracy())
    if benchmark.dataset_source:
        yield "  to get it", benchmark.dataset_source
    columns = benchmark.columns
    for role, names in (
        ("token ids", columns.input_ids),
        ("prompt", columns.prompt),
        ("reference", columns.reference),
    ):
        if names:
            yield f"  {role}", f"column {' or '.join(names)}"
    text = (
        "text, in the chat template" if benchmark.chat_template else "text, with no chat template"
    )
    yield "Prompts", f"the stored token ids; failing those, {text}" if columns.input_ids else text
    if benchmark.prompt_format:
        yield "  format", repr(benchmark.prompt_format)


def _work(benchmark: Benchmark) -> str:
    unit = "conversations" if benchmark.agentic else "samples"
    return (
        f"{benchmark.dataset}: {benchmark.samples:,} {unit}, up to "
        f"{benchmark.max_input_tokens:,} tokens in and {benchmark.max_new_tokens:,} out"
    )


def _of_the_runs(benchmark: Benchmark) -> Iterator[tuple[str, str]]:
    sampling = benchmark.sampling
    drawn = f"temperature {sampling.temperature:g}, top-p {sampling.top_p:g}"
    ways = [f"{drawn}, top-k {sampling.top_k or 'off'}" if sampling.temperature else "greedy"]
    if sampling.presence_penalty:
        ways.append(f"presence penalty {sampling.presence_penalty:g}")
    ways += [f"{name} {value}" for name, value in benchmark.chat_template_kwargs.items()]
    if sampling.min_new_tokens:
        ways.append(f"{sampling.min_new_tokens} new tokens or more")
    ways += [f"{name} ends after ids {list(ids)}" for name, ids in sampling.stop_sequences.items()]
    yield "Sampling", "; ".join(ways)
    if agentic := benchmark.agentic:
        salts, delays = ("with" if on else "without" for on in (agentic.salt, agentic.delays))
        yield "Load", f"`bench` replays the conversations, {salts} salts and {delays} delays"
        return
    yield "Duration", f"{benchmark.min_duration_s:g} s or more"
    for name, rules in benchmark.scenarios.items():
        yield name, "; ".join(_scenario(benchmark, rules)) or "no limits"
    yield "Required", "; ".join(" or ".join(group) for group in benchmark.required_scenarios)


def _scenario(benchmark: Benchmark, rules: ScenarioRules) -> Iterator[str]:
    limits = rules.ttft_limit_ms, rules.tpot_limit_ms, rules.latency_limit_ms
    for name, limit in zip(("TTFT", "TPOT", "latency"), limits, strict=True):
        if limit:
            yield f"p99 {name} {limit:g} ms"
    if own := rules.accuracy:
        yield f"scored on the {own.samples:,} samples of {own.dataset}"
    if rules.target_qps:
        yield f"default rate {rules.target_qps:g}/s"
    if rules.min_queries:
        yield f"{rules.min_queries:,} queries or more"
    if rules.speculation:
        yield f"may speculate {rules.speculation.steps} steps with {rules.speculation.head}"
    elif benchmark.restricts_speculation:
        yield "no speculative decoding"


def _of_accuracy(benchmark: Benchmark) -> Iterator[tuple[str, str]]:
    accuracy, targets = benchmark.accuracy, benchmark.accuracy_targets
    yield "Scorer", accuracy.scorer
    for metric, score in accuracy.reference.items():
        share = f"{100 * accuracy.target_fraction:g}% of {score:.10g}"
        yield f"  {metric}", f"{_range(targets[metric], None)} ({share})"
    for metric, band in accuracy.length.items():
        yield f"  {metric}", _range(band.least, band.most)


def _test(test: ComplianceTest) -> str:
    parts = [f"{test.min_queries:,} queries" + (f" of {test.dataset}" if test.dataset else "")]
    if test.min_score is not None:
        parts.append(f"exact_match {_range(test.min_score, None)}")
    if test.max_output_tokens:
        parts.append(f"mean reply {_range(test.min_output_tokens, test.max_output_tokens)} tokens")
    return "; ".join(parts)


def _range(least: float | None, most: float | None) -> str:
    if most is None:
        return f"at least {least or 0:.10g}"
    return f"{least:.10g} to {most:.10g}" if least else f"at most {most:.10g}"


def _columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
