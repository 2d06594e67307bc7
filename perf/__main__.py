"""Make the default model's tables in docs/performance.md, skipping those without their inputs."""

import argparse
import shlex
import subprocess
import sys
from collections.abc import Iterator

from perf.workload import BENCHMARK

_EXAMPLES = """\
examples:
  python -m perf --only serve report
  python -m perf --only acceptance --prompts gsm8k.jsonl"""

Word = str | None
"""None stands for a path that was not given."""


def given_peers(given: argparse.Namespace, ggufs: list[str] | None, *exported: Word) -> list[Word]:
    """Return the flags of each peer that has both its program and its weights, or else [None]."""
    flags: list[Word] = []
    if given.llama_server and ggufs:
        flags += ["--llama-server", given.llama_server, "--gguf", *ggufs]
    if given.openvino and any(exported):
        flags += ["--openvino", given.openvino, "--openvino-model", *filter(None, exported)]
    return flags or [None]


def against_peers(given: argparse.Namespace) -> Iterator[tuple[str, list[Word]]]:
    """Yield the scripts that compare each arithmetic with the peers at the same weight size."""
    prompts = (given.prompts or [BENCHMARK.dataset])[-1]
    for flag, (slower, faster), ggufs, exported in (
        ("--dtype", ("float32", "bfloat16"), given.gguf, given.openvino_fp16),
        ("--quantization", ("int8", "w8a8"), given.gguf_q8, given.openvino_int8),
    ):
        peers = given_peers(given, ggufs, exported)
        yield "arithmetic", ["--modes", slower, faster, "--rounds=7", *peers]
        one_stream = [*peers, "--offline=0"]
        for mode in (slower, faster):
            yield "speculation", [*one_stream, flag, mode, "--single=20", "--dataset", prompts]
        tasks = ["--by-task", "--single=6", "--dataset", given.spec_bench]
        yield "speculation", [*one_stream, flag, faster, *tasks]
        yield "engine", [*one_stream, flag, slower, "--single=6", "--dtypes", "float32"]
        yield "context", [*peers, flag, faster, "--prefills=1"]
    peers = given_peers(given, given.gguf_q8, given.openvino_fp16, given.openvino_int8)
    yield "quantization", ["--dataset", prompts, "--prompts=26", *peers]


def parts(given: argparse.Namespace) -> Iterator[tuple[str, list[Word]]]:
    """Yield each script of this package, with the flags used for the published figures."""
    yield from against_peers(given)
    yield "startup", []
    yield "startup", ["--only=run", "--quantization=int8"]
    yield "startup", ["--only=bench"]
    yield "scenarios", []
    for prompts in given.prompts or [None]:
        yield "acceptance", ["--dataset", prompts]
        yield "speculation", ["--dataset", prompts, "--single=0", "--offline=0", "--ttft=80"]
    yield "speculation", ["--single=6", "--offline=0", "--delayed"]
    yield "speculation", ["--single=0", "--offline=32", "--rounds=4"]
    yield "prefix_cache", []
    yield "torch_runner", []
    yield "qwen", []
    yield "serve", []
    yield "soak", []
    peers: list[Word] = [
        "--sdk",
        sys.prefix,
        "--aiperf",
        given.aiperf,
        "--guidellm",
        given.guidellm,
        *("--aiohttp", given.vllm, "--vllm", given.vllm, "--sglang", given.sglang),
        *("--more-streams", "384", "512", "768"),
    ]
    yield "client", peers
    yield "agreement", ["--vllm", given.vllm, "--sglang", given.sglang]
    for script in ("client_timing", "bench", "fleet", "peak", "pareto", "regression"):
        yield script, []
    yield "rouge", ["--peer-python", given.rouge_python]
    yield "images", []
    yield "accuracy_log", []
    yield "checker", [given.tree, "--version=v6.0"]
    yield "report", []


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m perf",
        description=__doc__,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--llama-server", metavar="PROGRAM", help="built for this CPU")
    add("--gguf", nargs="+", metavar="FILE", help="the default model in each 16-bit type to try")
    add("--gguf-q8", nargs=1, metavar="FILE", help="the same in Q8_0")
    add("--openvino", metavar="VENV", help="an environment that has openvino-genai")
    add("--openvino-fp16", metavar="DIR", help="the default model as optimum-cli exports it")
    add("--openvino-int8", metavar="DIR", help="the same in int8")
    add("--spec-bench", metavar="FILE", help="its question.jsonl")
    add("--prompts", nargs="+", metavar="FILE", help="data sets; the last is timed against peers")
    add("--aiperf", metavar="VENV", help="an environment that has it")
    add("--guidellm", metavar="VENV", help="an environment that has it")
    add("--vllm", metavar="VENV", help="an environment that has it")
    add("--sglang", metavar="VENV", help="an environment that has it")
    add("--rouge-python", metavar="PROGRAM", help="a Python that has rouge-score")
    add("--tree", metavar="DIR", help="a v6.0 submission that passes")
    add("--only", nargs="+", metavar="SCRIPT", help="such as engine or client")
    given = parser.parse_args()
    failed = []
    for script, words in parts(given):
        if given.only and script not in given.only:
            continue
        if None in words:
            print(f"\nSkipped perf.{script}: it lacks a peer or an input", flush=True)
            continue
        command = ["-m", f"perf.{script}", *map(str, words)]
        print(f"\n## python {shlex.join(command)}", flush=True)
        if subprocess.run([sys.executable, *command], check=False).returncode:
            failed.append(script)
    if failed:
        print(f"\nFailed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
