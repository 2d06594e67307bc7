"""The commands, with their examples. Their flags are the fields in `loadgen_harness.spec`."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from accuracy import cli as score_command
from backends.registry import built_in_names
from harness.cli import catalog, compare, export, report
from harness.cli.aliases import add_aliases
from loadgen_harness.arguments import Parser
from loadgen_harness.config import add_config_flag
from loadgen_harness.console import show
from loadgen_harness.flags import Spec, add_flags
from loadgen_harness.spec import (
    BenchSpec,
    ParetoSpec,
    PeakSpec,
    PrepareSpec,
    RunSpec,
    SubmitSpec,
    SweepSpec,
    TrainSpec,
)
from mtp_engine.server import cli as serve_command
from submission_checker import cli as check_command

_EXAMPLES = """\
examples:
  loadgen-harness run --scenario Offline --mode both
  loadgen-harness run --url http://127.0.0.1:8000 --scenario Server --target-qps 20
  loadgen-harness bench --url http://127.0.0.1:8000 --isl 1024 --osl 128 --concurrency 32
  loadgen-harness find-peak --url http://127.0.0.1:8000
  loadgen-harness compare runs/before runs/after
  loadgen-harness submit --submitter Acme

`loadgen-harness COMMAND --help` has that command's flags, and more examples."""

_RUN_EXAMPLES = """\
examples:
  loadgen-harness run --scenario Offline --mode both
  loadgen-harness run --scenario Server --target-qps 1.5
  loadgen-harness run --accuracy --dataset questions.jsonl --samples 32
  loadgen-harness run --model Qwen/Qwen3-0.6B --max-new-tokens 64 --output-dir runs/qwen
  loadgen-harness run --url http://127.0.0.1:8000 --input-len 1024 --output-len 128
  loadgen-harness run --config runs/qwen/config.toml --samples 64
  loadgen-harness run --benchmark llama3.1-8b --dataset cnn_eval.json --url http://127.0.0.1:8000

exit status:
  0 valid, 1 invalid or failed, 2 could not start, 130 interrupted"""

_BENCH_EXAMPLES = """\
examples:
  loadgen-harness bench --url http://127.0.0.1:8000 --isl 1024 --osl 128 --concurrency 32
  loadgen-harness bench --url http://127.0.0.1:8000 --dataset sharegpt.json --request-rate 4 \\
      --think-time 5 --warmup 30 --duration 300 --ttft-limit-ms 500 --tpot-limit-ms 50
  loadgen-harness bench --isl 64 --osl 32 --turns 4 --shared-prefix-len 512 --requests 4
  loadgen-harness bench --url http://127.0.0.1:8000 --dataset mooncake.jsonl --replay --shrink 16

exit status:
  0 valid, 1 over a limit or failed, 2 could not start, 130 interrupted"""

_PREPARE_EXAMPLES = """\
examples:
  loadgen-harness prepare --dataset questions.jsonl
  loadgen-harness prepare --dataset long.jsonl --overlong truncate --output samples.jsonl"""

_SCORE_EXAMPLES = """\
examples:
  loadgen-harness score runs/qwen
  loadgen-harness score --benchmark llama3.1-8b --dataset-file cnn_eval.json \\
      --mlperf-accuracy-file mlperf_log_accuracy.json
  loadgen-harness score --responses replies.jsonl --output scored.jsonl

exit status:
  0 no target is missed, 1 one is or a sample has no reply, 2 could not score"""

_CHECK_EXAMPLES = """\
examples:
  loadgen-harness check --input submission
  loadgen-harness check --input submission --version v6.0 --strict --csv summary.csv

exit status:
  0 the tree passes, 1 it does not, 2 a bad flag or a report that cannot be written"""

_BENCHMARKS_EXAMPLES = """\
examples:
  loadgen-harness benchmarks
  loadgen-harness benchmarks deepseek-r1 --round v5.1"""

_TRAIN_HEAD_EXAMPLES = """\
examples:
  loadgen-harness train-head --model Qwen/Qwen3-0.6B --output-dir heads/qwen --minutes 240
  loadgen-harness train-head --dataset my-prompts.jsonl --output-dir heads/mine"""


_PEAK_EXAMPLES = """\
examples:
  loadgen-harness find-peak --url http://127.0.0.1:8000 --ttft-limit-ms 2000 --tpot-limit-ms 80
  loadgen-harness find-peak --scenario Interactive --output-dir runs/peak
  loadgen-harness find-peak --scenario Interactive --output-dir runs/peak --resume

--target-qps is only the first rate to try. Every probe counts towards --max-probes, full runs too.

exit status:
  0 a rate is valid, 1 none is or the backend failed, 2 could not start, 130 interrupted"""

_SWEEP_EXAMPLES = """\
examples:
  loadgen-harness sweep --concurrency 1,2,4,8 --samples 32
  loadgen-harness sweep --url http://127.0.0.1:8000 --concurrency 1,8,64,256 --isl 1024 --osl 128
  loadgen-harness sweep --vary speculative-steps=0,1,3 --repeats 3 --samples 32
  loadgen-harness sweep --vary tp=1,2 --launch 'vllm serve Qwen/Qwen3-8B --port 8000 -tp {tp}'

Every level makes whole passes over the data, so give a large data set --samples.

exit status:
  0 every level is valid, 1 one is invalid, failed or lossy, 2 could not start, 130 interrupted"""

_PARETO_EXAMPLES = """\
examples:
  loadgen-harness pareto --duration 10 --no-accuracy
  loadgen-harness pareto --url http://127.0.0.1:8000 --max-concurrency 256 --dry-run
  loadgen-harness pareto --benchmark llama3.1-8b --url http://127.0.0.1:8000 \\
      --client inference-endpoint --client-config llama.yaml --system h100x1.json

Without --client it is a rehearsal, which MLPerf does not accept. Nothing is ever uploaded.

exit status:
  0 every run is valid, 1 one is invalid or failed, 2 could not start, 130 interrupted"""

_SUBMIT_EXAMPLES = """\
examples:
  loadgen-harness submit --submitter Acme
  loadgen-harness submit --benchmark llama3.1-8b --dataset cnn_eval.json --target-qps 40 \\
      --url http://127.0.0.1:8000 --system h100x1.json --submitter Acme
  loadgen-harness submit --from-runs results --system h100x1.json --submitter Acme

exit status:
  0 the tree passes, 1 it does not or a run failed, 2 could not start, 130 interrupted"""


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib import metadata

        try:
            version = metadata.version("loadgen-harness")
        except metadata.PackageNotFoundError:
            version = "(not installed)"
        show(f"loadgen-harness {version}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="loadgen-harness",
        description="Benchmark LLM inference with MLPerf LoadGen.",
        epilog=_EXAMPLES,
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(word: str, summary: str, examples: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(
            word, help=summary, description=description, epilog=examples, allow_abbrev=False
        )

    run = add("run", "run a benchmark", _RUN_EXAMPLES)
    for each in (parser, run):
        summary = "show the version and exit"
        each.add_argument(
            "--version", action=_ShowVersion, nargs=0, default=argparse.SUPPRESS, help=summary
        )
    _takes(run, RunSpec)
    _takes(add("bench", "measure your own workload", _BENCH_EXAMPLES), BenchSpec)
    _takes(add("find-peak", "find the highest valid Server rate", _PEAK_EXAMPLES), PeakSpec)
    _takes(add("sweep", "run at several levels of concurrency", _SWEEP_EXAMPLES), SweepSpec)
    _takes(add("pareto", "measure an MLPerf Endpoints curve", _PARETO_EXAMPLES), ParetoSpec)
    _takes(
        add("prepare", "tokenize a data set and show its lengths", _PREPARE_EXAMPLES), PrepareSpec
    )
    _calls(
        add("score", "score an accuracy run", _SCORE_EXAMPLES), _score, score_command.add_arguments
    )
    _calls(
        add("report", "write a run's report.html", report.EXAMPLES),
        report.run,
        report.add_arguments,
    )
    _calls(
        add("compare", "put runs side by side", compare.EXAMPLES),
        compare.run,
        compare.add_arguments,
    )
    _calls(
        add("export", "write a run as CSV, Parquet or vLLM's JSON", export.EXAMPLES),
        export.run,
        export.add_arguments,
    )
    _calls(
        add("check", "check a submission tree", _CHECK_EXAMPLES),
        check_command.run,
        check_command.add_arguments,
    )
    _takes(add("submit", "run, package and check a submission", _SUBMIT_EXAMPLES), SubmitSpec)
    _calls(
        add("benchmarks", "list the benchmarks, or show one", _BENCHMARKS_EXAMPLES),
        catalog.run,
        catalog.add_arguments,
    )
    _calls(
        add("serve", serve_command.SUMMARY, serve_command.EXAMPLES),
        serve_command.run,
        serve_command.add_arguments,
    )
    _takes(add("train-head", "train a draft head for a model", _TRAIN_HEAD_EXAMPLES), TrainSpec)
    return parser


def _takes(parser: argparse.ArgumentParser, kind: type[Spec]) -> None:
    parser.set_defaults(spec=kind)
    add_config_flag(parser)
    actions = add_flags(parser, kind)
    if "benchmark" in actions:
        add_aliases(parser, actions)
    if backend := actions.get("backend"):
        backend.help = f"{', '.join(built_in_names())}, {backend.help}"


def _calls(
    parser: argparse.ArgumentParser,
    command: Callable[[argparse.Namespace], int],
    add_arguments: Callable[[argparse.ArgumentParser], None],
) -> None:
    parser.set_defaults(command=command)
    add_arguments(parser)


def _score(args: argparse.Namespace) -> int:
    from accuracy.sources.run import find_accuracy_run
    from harness.report.writing import report_after_run

    status = score_command.run(args)
    if args.run_dir:
        report_after_run(find_accuracy_run(args.run_dir))
    return status
