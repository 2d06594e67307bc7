import json
import tomllib

import pytest

from accuracy.reference import generate, load_model, main
from benchmarks import DEFAULT_BENCHMARK, load_benchmark
from dataset import load_tokenizer

torch = pytest.importorskip("torch")

BENCHMARK = """format = 1
model = "{model}"
dataset = "smollm2-135m"
samples = 3
max_input_tokens = 1024
max_new_tokens = 4
"""


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(load_benchmark(DEFAULT_BENCHMARK).model)


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory, tokenizer):
    """A tiny model that stops often, and whose own defaults are not greedy."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    model = LlamaForCausalLM(config)
    stop_ids = list(range(0, len(tokenizer), 4))
    model.generation_config.update(do_sample=True, repetition_penalty=0.1, eos_token_id=stop_ids)
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def greedy(model, prompt, max_new_tokens):
    stop_ids, reply = model.generation_config.eos_token_id, []
    while len(reply) < max_new_tokens and not (reply and reply[-1] in stop_ids):
        logits = model(torch.tensor([prompt + reply])).logits[0, -1].detach()
        if not reply:
            logits[stop_ids] = -torch.inf
        reply.append(int(logits.argmax()))
    return reply


def test_batches_give_each_prompts_own_greedy_reply(model_dir, tokenizer):
    model = load_model(str(model_dir), tokenizer)
    prompts = [list(range(100 * length, 101 * length)) for length in (3, 9, 1, 6, 2, 12, 4)]
    replies = generate(model, prompts, max_new_tokens=6, batch_size=3)
    assert replies == [greedy(model, prompt, 6) for prompt in prompts]
    assert 2 <= min(map(len, replies)) < max(map(len, replies)) == 6


def test_it_prints_toml_and_saves_the_tokens(model_dir, tmp_path, capsys):
    path, output = tmp_path / "tiny.toml", tmp_path / "tokens.jsonl"
    path.write_text(BENCHMARK.format(model=model_dir.as_posix()))
    assert main(["--benchmark", str(path), "--samples", "2", "--output", str(output)]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("# NOT the benchmark's reference")
    assert tuple(tomllib.loads(printed)["accuracy"]["reference"]) == (
        "exact_match",
        "rouge1",
        "rouge2",
        "rougeL",
    )
    assert [json.loads(line)["sample"] for line in output.read_text().splitlines()] == [0, 1]
