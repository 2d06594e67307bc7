"""The client's CPU cost and TTFT error, beside those of other load clients.

Each in turn keeps the same number of chat streams open against a fresh paced server, and counts
TTFT from its own send. The error is against the times in the server's log, with requests matched
in the order that they were sent. A peer's path is that of a virtual environment which has it.

The server has one core. Where that is nearly full, the tokens/s are its limit and not the client's.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from harness.results.metrics import latency_stats
from loadgen_harness.arguments import path
from loadgen_harness.flags import Positive, argument_type, whole
from perf.paced import (
    TOKENIZER,
    PacedProcess,
    harness_command,
    paced_server,
    read_result,
    run_metered,
)

MODEL = "paced"
TTFT_MS = 100
PROMPT_TOKENS = 64

MOST_MEDIAN_ERROR_MS, MOST_P99_ERROR_MS = 1, 5

Ttfts = list[tuple[float, float]]
"""Each request's start, by any clock, and its TTFT in seconds."""
Contestant = tuple[list[str], Callable[[], Ttfts]]
"""A command, and how to read its TTFTs once it has run."""


@dataclass(frozen=True)
class Row:
    tokens_per_s: float
    cpu_us: float
    is_within: bool


def _tokenizer_folder() -> Path:
    """Return the copy that our own run has cached, so that no peer asks the hub."""
    return Path(hf_hub_download(TOKENIZER, "tokenizer.json", local_files_only=True)).parent


def ours(args: argparse.Namespace, server: PacedProcess, folder: Path) -> Contestant:
    flags = (
        f"--api chat --isl {PROMPT_TOKENS} --osl {args.tokens} "
        f"--requests {args.requests} --concurrency {args.streams} --workers 0"
    )
    return harness_command([server], folder, flags, "bench"), lambda: [
        (row["sent_s"], row["first_token_s"] - row["sent_s"]) for row in read_result(folder)[1]
    ]


def bare(args: argparse.Namespace, server: PacedProcess, folder: Path) -> Contestant:
    return _script(Path(sys.executable), "client_bare.py", args, server, folder)


def sdk(args: argparse.Namespace, server: PacedProcess, folder: Path) -> Contestant:
    return _script(args.sdk / "bin/python", "client_sdk.py", args, server, folder)


def aiohttp(args: argparse.Namespace, server: PacedProcess, folder: Path) -> Contestant:
    return _script(args.aiohttp / "bin/python", "client_aiohttp.py", args, server, folder)


def _script(
    python: Path, name: str, args: argparse.Namespace, server: PacedProcess, folder: Path
) -> Contestant:
    script = Path(__file__).with_name(name)
    words = (python, script, server.url, MODEL, args.streams, args.requests)
    return [*map(str, (*words, args.tokens))], lambda: json.loads(
        (folder / "ttft.json").read_text()
    )


def aiperf(args: argparse.Namespace, server: PacedProcess, folder: Path) -> Contestant:
    # By default it would also look for GPU exporters on other ports.
    flags = (
        f"profile --url {server.url} --model {MODEL} --tokenizer {TOKENIZER} --endpoint-type chat "
        f"--streaming --concurrency {args.streams} --request-count {args.requests} "
        f"--isl {PROMPT_TOKENS} --osl {args.tokens} --use-server-token-count --ui none "
        "--no-gpu-telemetry --no-server-metrics --artifact-dir out"
    )

    def ttfts() -> Ttfts:
        return [
            (
                row["metadata"]["request_start_ns"],
                row["metrics"]["time_to_first_token"]["value"] / 1000,
            )
            for row in _read_lines(folder / "out/profile_export.jsonl")
        ]

    return [str(args.aiperf / "bin/aiperf"), *flags.split()], ttfts


def guidellm(args: argparse.Namespace, server: PacedProcess, folder: Path) -> Contestant:
    flags = (
        f"run --backend kind=openai_http,target={server.url},model={MODEL} "
        f"--profile kind=concurrent,streams={args.streams} "
        f"--constraint kind=max_requests,count={args.requests} "
        f"--tokenizer kind=huggingface_auto,model={TOKENIZER} "
        f"--data kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={args.tokens} "
        "--output kind=json,path=out.json --disable-console"
    )

    def ttfts() -> Ttfts:
        requests = json.loads((folder / "out.json").read_text())["benchmarks"][0]["requests"]
        return [
            (each["request_start_time"], each["time_to_first_token_ms"] / 1000)
            for each in requests["successful"]
        ]

    return [str(args.guidellm / "bin/guidellm"), *flags.split()], ttfts


def vllm(args: argparse.Namespace, server: PacedProcess, folder: Path) -> Contestant:
    return _vllm([str(args.vllm / "bin/vllm")], args, server, folder)


def vllm_rust(args: argparse.Namespace, server: PacedProcess, folder: Path) -> Contestant:
    (program,) = args.vllm.glob("lib/*/site-packages/vllm/vllm-rs")
    return _vllm([str(program)], args, server, folder)


def _vllm(
    program: list[str], args: argparse.Namespace, server: PacedProcess, folder: Path
) -> Contestant:
    flags = (
        "bench serve --backend openai-chat --endpoint /v1/chat/completions --dataset-name random "
        "--save-result --save-detailed --result-filename out.json"
    )
    return _serving_benchmark([*program, *flags.split()], args, server, folder)


def sglang_rust(args: argparse.Namespace, server: PacedProcess, folder: Path) -> Contestant:
    flags = (
        "-m sglang.benchmark.rust_client --backend vllm-chat --dataset-name random-ids "
        "--random-range-ratio 1 --output-details --output-file out.json"
    )
    command = [str(args.sglang / "bin/python"), *flags.split()]
    return _serving_benchmark(command, args, server, folder)


def _serving_benchmark(
    command: list[str], args: argparse.Namespace, server: PacedProcess, folder: Path
) -> Contestant:
    """Add the flags that vLLM's and SGLang's benchmarks share."""
    flags = (
        f"--base-url {server.url} --model {MODEL} --random-input-len {PROMPT_TOKENS} "
        f"--random-output-len {args.tokens} --num-prompts {args.requests} "
        f"--max-concurrency {args.streams} --disable-tqdm"
    )

    def ttfts() -> Ttfts:
        saved = json.loads((folder / "out.json").read_text())
        starts = saved.get("start_times") or range(len(saved["ttfts"]))
        return list(zip(starts, saved["ttfts"], strict=True))

    return [*command, *flags.split(), "--tokenizer", str(_tokenizer_folder())], ttfts


PEERS = {
    "sdk": [sdk],
    "aiohttp": [aiohttp],
    "aiperf": [aiperf],
    "guidellm": [guidellm],
    "vllm": [vllm, vllm_rust],
    "sglang": [sglang_rust],
}


def _read_lines(file: Path) -> list[Any]:
    return list(map(json.loads, file.read_text().splitlines()))


def measure(make: Callable[..., Contestant], args: argparse.Namespace) -> Row:
    """Run one client, and print its row."""
    with tempfile.TemporaryDirectory() as tmp:
        folder, log = Path(tmp), Path(tmp, "times.jsonl")
        pace = {"ttft_ms": TTFT_MS, "tpot_ms": args.tpot_ms, "tokens": args.tokens}
        with paced_server(times=log, **pace) as server:
            command, read_ttfts = make(args, server, folder)
            idle_cpu_s = sum(server.process.cpu_times()[:2])
            cost = run_metered(command, [server], folder)
            server_cpu_s = sum(server.process.cpu_times()[:2]) - idle_cpu_s
        ttfts = sorted(read_ttfts())
        # guidellm 0.8.1 can stop reading its own results just before the last one.
        if not args.requests - (make is guidellm) <= len(ttfts) <= args.requests:
            sys.exit(f"{make.__name__} completed {len(ttfts)} of {args.requests} requests")
        # Any earlier requests were a warm-up.
        served = sorted(_read_lines(log), key=lambda row: row["arrived_at"])[-args.requests :]
        true_ms = [1000 * (row["chunks"][0][0] - row["arrived_at"]) for row in served]
        error = latency_stats(
            abs(1000 * s - true) for (_, s), true in zip(ttfts, true_ms, strict=False)
        )
        assert error
        tokens = args.requests * args.tokens
        took_s = max(row["chunks"][-1][0] for row in served) - served[0]["arrived_at"]
        is_within = error.p50 <= MOST_MEDIAN_ERROR_MS and error.p99 <= MOST_P99_ERROR_MS
        row = Row(tokens / took_s, 1e6 * cost.cpu_s / tokens, is_within)
        print(
            f"| {make.__name__} | {args.streams} | {row.tokens_per_s:,.0f} "
            f"| {row.cpu_us:.1f} | {cost.rss_mib:.0f} "
            f"| {error.p50:.2f} | {error.p99:.2f} | {'yes' if is_within else 'no'} "
            f"| {server_cpu_s / took_s:.0%} |",
            flush=True,
        )
        if make is ours:
            _compare_figures(read_result(folder)[0], served, true_ms)
        return row


def _compare_figures(result: dict[str, Any], served: list[Any], true_ms: list[float]) -> None:
    """Show the figures that `bench` reported. Its TTFT counts from when a request was due."""
    gaps = (1000 * (b[0] - a[0]) for row in served for a, b in pairwise(row["chunks"]))
    for key, true in (("ttft_ms", latency_stats(true_ms)), ("chunk_gap_ms", latency_stats(gaps))):
        assert true
        print(
            f"{key}, p50 and p99: we report {result[key]['p50']:.2f} and {result[key]['p99']:.2f}; "
            f"the server's log has {true.p50:.2f} and {true.p99:.2f}",
            file=sys.stderr,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    for name in PEERS:
        add(f"--{name}", type=lambda text: path(text).absolute(), metavar="VENV")
    add("--streams", type=whole(1), default=256)
    add("--more-streams", type=whole(1), nargs="*", default=[], help="for ours, to find its limit")
    add("--rounds", type=whole(1), default=4, help="requests on each stream")
    add("--tokens", type=whole(2), default=200)
    add("--tpot-ms", type=argument_type(Positive), default=10)
    args = parser.parse_args()

    print(
        "| Client | Streams | Tokens/s | CPU µs per token | Peak MiB | TTFT error, p50 ms | p99 ms "
        f"| Within {MOST_MEDIAN_ERROR_MS} and {MOST_P99_ERROR_MS} ms | Server's core |"
        f"\n|---{'|---:' * 8}|"
    )
    peers = [make for name, makers in PEERS.items() if vars(args)[name] for make in makers]
    runs = [(make, args.streams) for make in (ours, bare, *peers)]
    rows = defaultdict(list)
    for make, streams in runs + [(ours, streams) for streams in args.more_streams]:
        args.streams, args.requests = streams, streams * args.rounds
        rows[make].append(measure(make, args))
    if sdk in rows:
        share = rows[ours][0].cpu_us / rows[sdk][0].cpu_us
        print(f"\nOur CPU for each token is {share:.0%} of the SDK's.")
    most = max((row.tokens_per_s for row in rows[ours] if row.is_within), default=0)
    print(f"The most tokens/s that one process of ours timed within the errors: {most:,.0f}")


if __name__ == "__main__":
    main()
