"""Qwen3.5: Gated DeltaNet, its recurrent state and its MTP head, against transformers."""

import json
import os

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mtp_engine import Engine, EngineConfig, ModelError, SamplingParams, heads, host
from mtp_engine.torch.device import Device
from mtp_engine.training.train import train_head
from tests.mtp_engine import tiny
from tests.mtp_engine.test_families import logits_in_chunks
from tests.mtp_engine.test_heads import check_draft_logits, mtp_oracle

EXPERTS = {
    "family": "qwen3_5_moe",
    "hidden_size": 48,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 20,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
MODELS = {
    "tied": {},
    "untied-bf16-ungrouped": {
        "tie_word_embeddings": False,
        "dtype": torch.bfloat16,
        "linear_num_value_heads": 2,
        "linear_conv_kernel_dim": 3,
        "partial_rotary_factor": 0.5,
    },
    "experts": EXPERTS,
}
slow = pytest.mark.skipif(not os.environ.get("CI"), reason="slow; CI=true runs it")
CASES = [("cpu", "tied"), ("cpu", "untied-bf16-ungrouped"), ("torch", "experts")]
CASES += [pytest.param("torch", name, marks=slow) for name in ("tied", "untied-bf16-ungrouped")]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, tiny.save_qwen(folder)[0]


@pytest.mark.parametrize(("runner", "name"), CASES)
def test_logits_and_drafts_match_transformers(name, runner, tmp_path, open_engine):
    model, head = tiny.save_qwen(tmp_path / "model", **MODELS[name])
    tokens, engine = tiny.prompt(100), open_engine(tmp_path / "model")
    assert (engine.speculative_steps, engine.warnings, engine.deviations) == (3, [], [])
    ours = logits_in_chunks(engine, tokens, [80, 20])
    np.testing.assert_allclose(ours, model(torch.tensor([tokens])).logits[0], atol=3e-4)
    uneven = logits_in_chunks(engine, tokens, [*range(1, 14), 9])
    np.testing.assert_allclose(uneven, ours, rtol=0, atol=0 if runner == "cpu" else 3e-4)
    check_draft_logits(open_engine, tmp_path, mtp_oracle(model, head))


def test_a_tree_gives_way_to_a_chain_with_a_warning(qwen):
    with Engine(str(qwen[0]), EngineConfig(runner="cpu", draft_tree=8)) as engine:
        assert (engine.config.draft_tree, engine.speculative_steps, engine.deviations) == (0, 3, [])
        assert "the drafts form a chain" in engine.warnings[0]


def test_the_text_model_saved_alone_runs(tmp_path, open_engine):
    model, tokens = tiny.save_model(tmp_path, "qwen3_5_text", **tiny.QWEN), tiny.prompt(20)
    ours = logits_in_chunks(open_engine(tmp_path), tokens, [20])
    np.testing.assert_allclose(ours, model(torch.tensor([tokens])).logits[0], atol=2e-3)


def test_any_rejections_chunks_and_preemptions_give_the_same_tokens(qwen, runner):
    folder, preemptions = str(qwen[0]), []
    params = SamplingParams(max_new_tokens=30, ignore_eos=True, temperature=1, seed=1, logprobs=0)
    prompts = [tiny.prompt(length, seed=length) for length in (1, 2, 9, 15, 30, 31, 50)]
    with Engine(folder, EngineConfig(runner="cpu", speculative_steps=0)) as plain:
        expected = [plain.generate([prompt], params)[0] for prompt in prompts]
    texts = [prompt + end.token_ids for prompt, end in zip(prompts, expected, strict=True)]

    examples = (10 if runner == "cpu" else 2) * (5 if os.environ.get("CI") else 1)

    @settings(max_examples=examples, deadline=None, derandomize=True)
    @example([2, 3, 4, 5], set(range(0, 80, 5)), {"prefill_chunk": 20, "speculative_steps": 3})
    @given(
        chosen=st.lists(st.sampled_from(range(len(prompts))), min_size=3, max_size=5, unique=True),
        wrong=st.sets(st.integers(0, 80), max_size=40),
        options=st.fixed_dictionaries(
            {
                "max_batch_size": st.sampled_from([5, 3, 2, 1]),
                "prefill_chunk": st.sampled_from([7, 3, 20, 64]),
                "speculative_steps": st.sampled_from([3, None, 1, 5, 0]),
                "delayed_sampling": st.booleans(),
            }
        ),
    )
    def check(chosen, wrong, options):
        config = EngineConfig(cache_tokens=96, **tiny.RUNNERS[runner] | options)
        with Engine(folder, config) as engine:
            if engine.speculative_steps:
                tiny.script(engine, [texts[i] for i in chosen], wrong.__contains__)
            ends = engine.generate([prompts[i] for i in chosen], params)
            preemptions.append(engine.stats.preemptions)
        for index, end in zip(chosen, ends, strict=True):
            assert end.token_ids == expected[index].token_ids
            ours, theirs = ([p.chosen for p in each.logprobs] for each in (end, expected[index]))
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=0 if runner == "cpu" else 3e-4)

    check()
    assert any(preemptions)


@pytest.mark.parametrize("runner", ["cpu"])
def test_int8_stays_close(qwen, open_engine):
    (folder, model), tokens = qwen, tiny.prompt(60)
    expected = model(torch.tensor([tokens])).logits[0].numpy()
    ours = logits_in_chunks(
        open_engine(folder, quantization="int8", draft_vocab_size=50), tokens, [60]
    )
    assert 0 < np.linalg.norm(ours - expected) < 0.1 * np.linalg.norm(expected)


def test_the_recurrent_state_counts_in_the_memory_budget(qwen, open_engine, monkeypatch):
    free, state = 3 << 20, 2 * 4 * 18 * 35 * 4  # layers, value heads, a head's floats, bytes
    monkeypatch.setattr(host, "free_memory", lambda: free)
    monkeypatch.setattr(Device, "free_memory", lambda self: free)
    engine = open_engine(qwen[0])
    seats = engine.config.max_batch_size
    assert 1 < seats <= free // 4 // state
    assert engine.warnings[0].startswith(f"--max-batch-size is lowered from 64 to {seats},")


@pytest.mark.skipif(tiny.DEVICE != "cpu", reason="a GPU drafts among all tokens")
def test_a_large_vocabulary_is_reduced_for_drafts_and_that_is_recorded(
    qwen, open_engine, monkeypatch
):
    monkeypatch.setattr(heads, "_DRAFT_VOCABULARY", 16)
    engine, drafts = open_engine(qwen[0]), set()
    tiny.watch_drafts(engine, lambda known, new: drafts.update(new))
    engine.generate(
        [tiny.prompt(9)], SamplingParams(max_new_tokens=40, ignore_eos=True, temperature=2, seed=0)
    )
    assert {99, 100} & drafts
    assert drafts <= {*range(14), 99, 100}
    assert engine.config.draft_vocab_size == 16
    assert engine.deviations == ["the head drafts among 16 of 101 tokens (--draft-vocab-size)"]
    assert open_engine(qwen[0], draft_vocab_size=101).deviations == []


def test_train_head_refuses_it_before_any_work(qwen, tmp_path):
    with pytest.raises(ModelError, match="drafts with its own head"):
        train_head(str(qwen[0]), tmp_path / "head", 1, None)


def test_the_prefix_cache_is_off_and_says_so(qwen, open_engine):
    engine, prompt = open_engine(qwen[0], prefix_cache=True), tiny.prompt(70)
    first, second = (engine.generate([prompt], SamplingParams(max_new_tokens=4))[0] for _ in "12")
    assert (second.token_ids, second.cached_tokens) == (first.token_ids, 0)
    assert not engine.config.prefix_cache
    assert "the prefix cache is off" in engine.warnings[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["full_attention"]}, "for each of 3 layers"),
        ({"layer_types": ["linear_attention"] * 3}, "at least one layer of full_attention"),
        ({"linear_num_value_heads": 3}, "must be a multiple of linear_num_key_heads"),
        ({"rope_parameters": {"partial_rotary_factor": 0.3}}, "does not rotate whole pairs"),
        (
            {"linear_key_head_dim": 16},
            r"language_model.layers.0.linear_attn.conv1d.weight has shape",
        ),
    ],
)
def test_a_bad_config_is_refused_with_the_reason(changes, message, tmp_path):
    tiny.save_qwen(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=message):
        Engine(str(tmp_path), EngineConfig(runner="cpu"))
