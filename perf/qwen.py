"""Qwen3.5-0.8B's shapes with random weights: decoding, verifying and drafting, and transformers."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from loadgen_harness.flags import whole
from mtp_engine import Engine, EngineConfig, host
from mtp_engine.runner import Span
from perf import race
from perf.bandwidth import MemoryLimit
from perf.contestants import Ours, Transformers
from perf.workload import SingleStream, WorkItem

_SHAPE = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
_PROMPT, _NEW_TOKENS, _DRAFTS = 128, 24, 3


def save_random_model(folder: Path, layers: int) -> int:
    """Write a checkpoint with an MTP head. Return the bytes of weights that a decode reads."""
    config = AutoConfig.for_model("qwen3_5_text", num_hidden_layers=layers, **_SHAPE)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    own, size = dict(model.named_parameters()), config.hidden_size
    shapes = {name: tensor.shape for name, tensor in own.items()}
    shapes |= {f"mtp.layers.0.{n}": t.shape for n, t in model.model.layers[3].named_parameters()}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        shapes[f"mtp.{norm}.weight"] = torch.Size([size])
    shapes["mtp.fc.weight"] = torch.Size([size, 2 * size])
    pool = (0.02 * torch.randn(1_000_003)).bfloat16()  # drawing every weight would take a minute
    tensors = {
        name: pool.repeat(shape.numel() // len(pool) + 1)[: shape.numel()].view(shape)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config.save_pretrained(folder)
    return sum(tensors[name].nbytes for name in own)


class _OursOn(Ours):
    def __init__(self, name: str, folder: str, **options: Any) -> None:
        self.name, self.ends = name, []
        self.engine = Engine(folder, EngineConfig(runner="cpu", max_batch_size=1, **options))
        self.engine.warm_up()


class _TransformersOn(Transformers):
    def __init__(self, folder: str, dtype: str) -> None:
        self.name = f"transformers, {dtype}"
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def verify_cost(engine: Engine, clock: Callable[[], float] = time.perf_counter) -> float:
    """Time passes with drafts against those without, in turns. Every draft is accepted."""
    runner: Any = engine._runner
    span = partial(Span, pages=range(runner.capacity.pages)[:64])
    runner.forward([span(range(_PROMPT), 0, outputs=1)])
    position, ratios = _PROMPT, []
    for _ in range(12):
        seconds = []
        for rows in (1, 1, 1 + _DRAFTS, 1 + _DRAFTS):  # a pass also applies the last one's drafts
            began = clock()
            runner.forward([span(range(rows), position, outputs=rows)])
            seconds.append(clock() - began)
            position += rows
        ratios.append(seconds[3] / seconds[1])
    return median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=whole(1), default=host.usable_cores())
    parser.add_argument("--layers", type=whole(4), default=24)
    parser.add_argument("--rounds", type=whole(1), default=3)
    parser.add_argument("--dtypes", nargs="*", default=["float32"], help="for transformers")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    job = WorkItem(list(range(1000, 1000 + _PROMPT)), _NEW_TOKENS, is_forced=True)
    with tempfile.TemporaryDirectory() as folder:
        weights = save_random_model(Path(folder), args.layers)
        ours = partial(_OursOn, folder=folder, threads=args.threads)
        plain = ours("ours", speculative_steps=0)
        drafting = ours("ours, drafting", speculative_steps=_DRAFTS)
        memory = MemoryLimit(weights, args.threads)
        results = race.race_alone([memory, plain, drafting], [job] * args.rounds)
        verifying = verify_cost(drafting.engine)
        for dtype in args.dtypes:
            peer = _TransformersOn(folder, dtype)
            peer.alone(WorkItem(job.prompt[:2], 2))
            results[peer.name] = SingleStream([peer.alone(job)])

    limit, rate = results.pop(memory.name).decode_rate, results[plain.name].decode_rate
    spent = sum(timing.decode_s for timing in results.pop(drafting.name).timings)
    step_s = spent / sum(end.decode_steps for end in drafting.ends[-args.rounds :])
    race.print_table(
        ["", "Decode tokens/s", "Ratio of ours", f"TTFT for {_PROMPT} tokens, ms"],
        (
            [name, f"{r.decode_rate:.1f}", f"{rate / r.decode_rate:.2f}x", f"{r.ttft_ms:.0f}"]
            for name, r in results.items()
        ),
    )
    print(
        f"\nReading {weights / 1e6:.0f} MB of weights at {limit * weights / 1e9:.1f} GB/s allows "
        f"{limit:.1f} tokens/s. We reach {rate / limit:.0%} of that.\n"
        f"A pass that verifies {_DRAFTS} drafts costs {verifying:.2f} decodes, and with their "
        f"drafting {step_s * rate:.2f}."
    )


if __name__ == "__main__":
    main()
