"""SmolLM2-135M-Instruct, with its shipped head, and GPT-2."""

import itertools
import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from dataset import LengthBudget, build_samples, load_tokenizer, read_rows, resolve_dataset
from loadgen_harness.benchmarks import DEFAULT_BENCHMARK, load_benchmark
from mtp_engine import Engine, EngineConfig, SamplingParams
from tests.mtp_engine import tiny

BENCHMARK = load_benchmark(DEFAULT_BENCHMARK)
NEAR_TIE = 1e-3

in_ci = pytest.mark.skipif(
    not os.environ.get("CI"), reason="slow, and also tested on tiny models; CI=true runs it"
)


def generate(prompts, count=32, **options):
    """On one thread, which costs least beside other tests. `replies` and `tails` take them all."""
    config = EngineConfig(**{"runner": "cpu", "speculative_steps": 0, "threads": 1} | options)
    with Engine(BENCHMARK.model, config) as engine:
        ends = engine.generate(prompts, SamplingParams(max_new_tokens=count))
        return [end.token_ids for end in ends], ends, engine._scheduler.preemptions


@pytest.fixture(scope="module")
def prompts():
    rows = read_rows(resolve_dataset(BENCHMARK.dataset), limit=32)
    budget = LengthBudget(BENCHMARK.max_input_tokens, BENCHMARK.max_new_tokens)
    prepared = build_samples(rows, load_tokenizer(BENCHMARK.model), budget, "refuse")
    return [list(sample.input_ids) for sample in prepared.samples]


@pytest.fixture(scope="module")
def replies(prompts):
    return generate(prompts, max_batch_size=32, threads=None)[0]


def test_greedy_tokens_are_those_of_transformers_in_fp32(prompts, replies):
    """If each token is the oracle's best after those before it, the oracle generates them too."""
    model = AutoModelForCausalLM.from_pretrained(BENCHMARK.model, dtype=torch.float32)
    assert len(replies) == 32
    for prompt, reply in zip(prompts, replies, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
        shortfall = logits.max(-1).values - logits[range(len(reply)), reply]
        assert shortfall.max() < NEAR_TIE


@pytest.mark.parametrize("size", [1, 7])
@in_ci
def test_tokens_do_not_depend_on_the_batch(prompts, replies, size):
    assert generate(prompts, max_batch_size=size, prefill_chunk=50 * size)[0] == replies


@pytest.mark.parametrize("steps", [0, 3])
@in_ci
def test_tokens_survive_preemption(prompts, replies, steps):
    tokens, _, preemptions = generate(prompts[:12], cache_tokens=512, speculative_steps=steps)
    assert preemptions > 0
    assert tokens == replies[:12]


@pytest.mark.parametrize("size", [1, 32])
@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("steps", range(5))
@in_ci
def test_tokens_do_not_depend_on_speculation_or_delay(tails, steps, delayed, size):
    prompts, replies = (part[: max(size, 4)] for part in tails)
    options = {"speculative_steps": steps, "delayed_sampling": delayed, "max_batch_size": size}
    threads = None if steps == 3 else 1
    tokens, ends, _ = generate(prompts, 12, prefill_chunk=512, threads=threads, **options)
    assert tokens == replies
    assert max(len(end.drafted) for end in ends) == steps
    assert any(sum(end.accepted) for end in ends) == (steps > 0)


@pytest.fixture(scope="module")
def tails(prompts):
    """Only the end of each prompt: twenty engines reading all of them would take minutes."""
    short = [prompt[-16:] for prompt in prompts]
    return short, generate(short, 12, threads=None)[0]


def test_the_shipped_head_and_prompt_lookup_are_the_default_and_earn_their_keep(
    prompts, replies, monkeypatch
):
    """A head that is loaded wrongly gives about 1 token per step."""
    tiny.fix_costs(monkeypatch, row=0.05, head=0.04)

    def tokens_per_step(**options):
        tokens, ends, _ = generate(prompts[:8], speculative_steps=None, max_batch_size=1, **options)
        assert tokens == replies[:8]
        return sum(len(t) - 1 for t in tokens) / sum(end.decode_steps for end in ends)

    assert 1.4 < tokens_per_step(prompt_lookup=False) < tokens_per_step()


@pytest.mark.parametrize(
    ("name", "all_steps"), [(BENCHMARK.model, (0, 3)), ("openai-community/gpt2", (0,))]
)
def test_the_torch_runner_gives_the_tokens_of_transformers(name, all_steps, prompts):
    """A head that is loaded wrongly has no draft accepted."""
    prompts, count = [prompts[0][-21:], prompts[1][-9:]], 8
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    replies = []
    for steps, delayed in itertools.product(all_steps, (False, True)):
        options = {"speculative_steps": steps, "delayed_sampling": delayed, "prompt_lookup": False}
        with Engine(name, EngineConfig(**tiny.RUNNERS["torch"] | options)) as engine:
            ends = engine.generate(prompts, SamplingParams(max_new_tokens=count, ignore_eos=True))
        assert (sum(sum(end.accepted) for end in ends) > 1) == (steps > 0)
        replies.append([end.token_ids for end in ends])
    assert all(each == replies[0] for each in replies)
    for prompt, reply in zip(prompts, replies[0], strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=count).logits[0]
        assert logits.argmax(-1).tolist() == reply
