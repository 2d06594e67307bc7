"""Send the same requests with this harness, `vllm bench serve` and SGLang's benchmark.

It fails unless all report the same input and output lengths, and prints the times of each.
A peer's path is that of a virtual environment which has it.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import loadgen_harness as lh
from dataset import load_tokenizer
from dataset.tokenize.tokenizer import encode_prompt
from loadgen_harness.flags import whole
from perf.paced import TOKENIZER, paced_server

TTFT_MS, TPOT_MS = 100, 10
_DATA, _RESULT = "data.json", "peer.json"
_WORDS = ("the", "small", "dog", "ran", "over", "old", "bridge", "and", "river", "home")
"""After a space each is one token, so the paced server's count of words is the true length."""
_COLUMNS = ("Mean TTFT ms", "p99 TTFT ms", "Mean TPOT ms", "p99 TPOT ms", "Tokens/s")
_PEER_KEYS = ("mean_ttft_ms", "p99_ttft_ms", "mean_tpot_ms", "p99_tpot_ms", "output_throughput")
_PEER_ENVIRONMENT = {"NO_PROXY": "127.0.0.1", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1"}


class Reported(NamedTuple):
    lengths: list[tuple[int, int]]
    """Each request's input and output tokens, sorted, since each client has its own order."""
    figures: list[float]
    """In the order of the table's columns."""


def write_data(count: int, file: Path) -> None:
    """Write prompts of 16 to 128 tokens: as ids for us, and in ShareGPT's form for the peers."""
    tokenizer, choose, rows = load_tokenizer(TOKENIZER), random.Random(0), []
    for _ in range(count):
        text = " " + " ".join(choose.choices(_WORDS, k=choose.randint(16, 128)))
        ids = encode_prompt(text, tokenizer, chat_template=False)
        turns = [{"from": "human", "value": text}, {"from": "gpt", "value": "Yes."}]
        rows.append({"input_ids": ids, "conversations": turns})
    file.write_text(json.dumps(rows))


def ours(args: argparse.Namespace, folder: Path) -> Reported:
    sweep = lh.sweep(
        url=args.url,
        tokenizer=TOKENIZER,
        dataset=folder / _DATA,
        prompt_column="input_ids",
        concurrency=[args.concurrency],
        min_queries=args.requests,
        min_duration=0,
        max_new_tokens=args.tokens,
        ignore_eos=True,
        output_dir=folder / "ours",
        quiet=True,
    )
    assert isinstance(sweep, lh.SweepResult)
    run = lh.load(sweep.folder / sweep.points[0].folder)
    assert isinstance(run, lh.Result)
    if not (run.ttft_ms and run.tpot_ms and run.tokens_per_s):
        sys.exit(f"our run is {run.status}: {'; '.join(run.reasons)}")
    times = [run.ttft_ms.mean, run.ttft_ms.p99, run.tpot_ms.mean, run.tpot_ms.p99]
    lengths = zip(run.requests.input_tokens, run.requests.output_tokens, strict=True)
    return Reported(sorted(lengths), [*times, run.tokens_per_s])


def vllm(args: argparse.Namespace, folder: Path) -> Reported:
    flags = (
        "bench serve --ignore-eos --temperature 0 --num-warmups 1 "
        f"--save-result --save-detailed --result-filename {_RESULT}"
    )
    return _run_peer(args.vllm / "bin/vllm", flags, args, folder)


def sglang(args: argparse.Namespace, folder: Path) -> Reported:
    flags = f"-m sglang.benchmark.serving --output-details --output-file {_RESULT}"
    return _run_peer(args.sglang / "bin/python", flags, args, folder)


def _run_peer(program: Path, flags: str, args: argparse.Namespace, folder: Path) -> Reported:
    common = (
        f"--backend vllm --base-url {args.url} --model {TOKENIZER} --dataset-name sharegpt "
        f"--dataset-path {_DATA} --sharegpt-output-len {args.tokens} --num-prompts {args.requests} "
        f"--max-concurrency {args.concurrency} --disable-tqdm"
    )
    done = subprocess.run(
        [program, *flags.split(), *common.split()],
        cwd=folder,
        env=os.environ | _PEER_ENVIRONMENT,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit(f"{program} ended with status {done.returncode}:\n{done.stderr[-3000:]}")
    saved: dict[str, Any] = json.loads((folder / _RESULT).read_text())
    (folder / _RESULT).unlink()
    lengths = zip(saved["input_lens"], saved["output_lens"], strict=True)
    return Reported(sorted(lengths), [saved[key] for key in _PEER_KEYS])


def _venv(text: str) -> Path:
    folder = Path(text).expanduser().absolute()
    if not (folder / "bin/python").exists():
        raise argparse.ArgumentTypeError(f"{text} is not a virtual environment")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--vllm", type=_venv, required=True, metavar="VENV")
    add("--sglang", type=_venv, required=True, metavar="VENV")
    add("--url", help=f"a server of {TOKENIZER}, without /v1 (default: one of known timing)")
    add("--requests", type=whole(1), default=256)
    add("--concurrency", type=whole(1), default=16)
    add("--tokens", type=whole(4), default=50, help="in each reply")
    args = parser.parse_args()

    print(f"| Client | Requests | Tokens in | Tokens out | {' | '.join(_COLUMNS)} |")
    print("|---" + "|---:" * (3 + len(_COLUMNS)) + "|")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_data(args.requests, folder / _DATA)
        if not args.url:
            pace = {"ttft_ms": TTFT_MS, "tpot_ms": TPOT_MS, "tokens": args.tokens}
            args.url = stack.enter_context(paced_server(**pace)).url
        our = ours(args, folder)
        print_row("Ours", our, [f"{figure:,.2f}" for figure in our.figures])
        for name, peer in (("`vllm bench serve`", vllm), ("SGLang's benchmark", sglang)):
            their = peer(args, folder)
            pairs = zip(their.figures, our.figures, strict=True)
            print_row(name, their, [f"{a:,.2f} ({a / b - 1:+.1%})" for a, b in pairs])
            if their.lengths != our.lengths:
                sys.exit(f"{name} and this harness report different input or output lengths")
    print("\nAll three report the same input and output lengths.")


def print_row(name: str, reported: Reported, cells: list[str]) -> None:
    counts = [len(reported.lengths), *map(sum, zip(*reported.lengths, strict=True))]
    print(f"| {' | '.join([name, *(f'{count:,}' for count in counts), *cells])} |", flush=True)


if __name__ == "__main__":
    main()
