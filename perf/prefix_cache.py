"""TTFT of the later turns of a long conversation on the local engine, cached and uncached."""

import argparse
import asyncio
import itertools
import time
from typing import NamedTuple

from backends import Request
from backends.local import LocalBackend
from dataset import load_tokenizer, read_rows, resolve_dataset
from loadgen_harness.flags import whole
from loadgen_harness.spec import RUNNERS
from perf.workload import BENCHMARK

_LIMIT = 0.2
_REPLY_TOKENS = 48


class Turn(NamedTuple):
    ttft_ms: float
    token_ids: list[int]
    cached_tokens: int | None
    decode_steps: int | None


async def ask(backend: LocalBackend, prompt: list[int], salt: str | None) -> Turn:
    request = Request(input_ids=prompt, max_new_tokens=_REPLY_TOKENS, cache_salt=salt)
    start = time.monotonic()
    chunks = [chunk async for chunk in backend.generate(request)]
    first, last = chunks[0], chunks[-1]
    assert first.received_at and last.usage
    return Turn(
        ttft_ms=1000 * (first.received_at - start),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        cached_tokens=last.usage.cached_tokens,
        decode_steps=last.drafts.decode_steps if last.drafts else None,
    )


async def converse(args: argparse.Namespace) -> bool:
    """Print each later turn, and return whether all were fast enough and had the same tokens."""
    tokenizer, passed = load_tokenizer(BENCHMARK.model), True
    questions = itertools.cycle(
        str(r.prompt) for r in read_rows(resolve_dataset(BENCHMARK.dataset))
    )
    notes = ""
    while len(tokenizer.encode(notes)) < args.tokens:
        notes += f"{next(questions)}\n"
    messages = [{"role": "system", "content": notes}]
    backend = LocalBackend(BENCHMARK.model, prefix_cache=True, runner=args.runner)
    try:
        await backend.start()
        for number in range(1, args.turns + 1):
            messages.append({"role": "user", "content": next(questions)})
            text = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
            prompt = tokenizer.encode(str(text), add_special_tokens=False)
            hit = await ask(backend, prompt, "conversation")
            reply = tokenizer.decode(hit.token_ids, skip_special_tokens=True)
            messages.append({"role": "assistant", "content": str(reply)})
            if number > 1:
                miss = await ask(backend, prompt, None)
                ratio, is_same = hit.ttft_ms / miss.ttft_ms, hit.token_ids == miss.token_ids
                passed &= ratio < _LIMIT and is_same
                print(
                    f"Turn {number}: {hit.cached_tokens:,} of {len(prompt):,} tokens cached. "
                    f"TTFT {hit.ttft_ms:,.0f} ms against {miss.ttft_ms:,.0f} ms = {ratio:.3f}. "
                    f"{'The same' if is_same else 'OTHER'} {len(hit.token_ids)} tokens, "
                    f"in {hit.decode_steps} decode steps against {miss.decode_steps}."
                )
    finally:
        await backend.close()
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=whole(1), default=2000, metavar="N", help="of history")
    parser.add_argument("--turns", type=whole(2), default=3, metavar="N")
    parser.add_argument("--runner", choices=RUNNERS)
    if not asyncio.run(converse(parser.parse_args())):
        raise SystemExit(f"A turn had other tokens, or {_LIMIT} of the uncached TTFT or more.")


if __name__ == "__main__":
    main()
