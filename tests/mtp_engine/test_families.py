"""Logits against transformers, on tiny random models."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from mtp_engine import Engine, EngineConfig, ModelError, SamplingParams
from mtp_engine.cpu.kernels.simd import LANES
from mtp_engine.runner import Span
from mtp_engine.torch import layout
from tests.mtp_engine import tiny


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


STRETCH = {"factor": 4.0, "original_max_position_embeddings": 40}
MODELS = {
    "llama": {},
    "tied-bf16-sharded": {"tie_word_embeddings": True, "dtype": torch.bfloat16, "shard": "20KB"},
    "llama-fp16-biases": {"dtype": torch.float16, "attention_bias": True, "mlp_bias": True},
    "llama-one-kv-head": {"num_key_value_heads": 1, "head_dim": 64},
    "llama-no-gqa": {"num_key_value_heads": 6},
    "rope-linear": rope("linear", factor=3.0),
    "rope-dynamic": rope("dynamic", factor=3.0),
    "rope-llama3": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH),
    "rope-yarn": rope("yarn", **STRETCH),
    "rope-yarn-mscale": rope("yarn", mscale=2.0, mscale_all_dim=0.5, truncate=False, **STRETCH),
    "mistral": {"family": "mistral", "sliding_window": None},
    "mistral-window": {"family": "mistral", "sliding_window": 21, "dtype": torch.bfloat16},
    "qwen2": {"family": "qwen2", "dtype": torch.bfloat16},
    "qwen2-window": {
        "family": "qwen2", "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1
    },
    "qwen3": {"family": "qwen3", "head_dim": 24, "tie_word_embeddings": True},
}  # fmt: skip


def logits_in_chunks(engine, tokens, sizes):
    pages = [7, 2, 9, 0, 4, 11, 5]
    rows, start = [], 0
    for size in sizes:
        span = Span(tokens[start : start + size], start, pages, outputs=size)
        run = logits_in_torch if engine.config.runner == "torch" else logits_on_cpu
        rows.append(run(engine._runner, span))
        start += size
    return np.concatenate(rows)


def logits_on_cpu(runner, span):
    return runner.forward([span]).logits.copy()


@torch.inference_mode()
def logits_in_torch(runner, span):
    start, tokens, outputs = runner.device.integers([span.start], span.tokens, range(span.outputs))
    spans = [layout.TorchSpan(span.outputs, span.pages, span.start + span.outputs)]
    return runner.forward(layout.Layout(runner.device, spans, start), tokens, outputs).logits.cpu()


# The torch runner takes its RoPE from transformers, but for switching off the dynamic kind.
CASES = [("cpu", name) for name in MODELS]
CASES += [("torch", name) for name in MODELS if "rope" not in name or "dynamic" in name]


@pytest.mark.parametrize(("runner", "name"), CASES)
def test_logits_match_transformers_and_ignore_chunking(name, runner, tmp_path, open_engine):
    model, tokens = tiny.save_model(tmp_path, **MODELS[name]), tiny.prompt(100)
    expected = model(torch.tensor([tokens])).logits[0].numpy()
    ours = logits_in_chunks(open_engine(tmp_path), tokens, [60, 40])
    np.testing.assert_allclose(ours, expected, atol=2e-4)
    uneven = logits_in_chunks(open_engine(tmp_path, threads=1), tokens, [*range(1, 14), 9])
    np.testing.assert_allclose(uneven, ours, rtol=0, atol=0 if runner == "cpu" else 2e-4)


@pytest.mark.parametrize(
    ("target", "dtype"), [("other width", torch.bfloat16), ("generic CPU", torch.float16)]
)
def test_other_vector_targets_match_transformers(target, dtype, tmp_path):
    """The vector width that this process does not use, and a CPU with no extensions."""
    width = 16 if target == "other width" and LANES == 8 else 8
    model, tokens = tiny.save_model(tmp_path, dtype=dtype), tiny.prompt(70)
    program = f"""
import sys, numpy
from mtp_engine.cpu.kernels.simd import LANES
assert LANES == {width}
from mtp_engine import Engine, EngineConfig, SamplingParams
configs = [EngineConfig(runner="cpu", quantization=each) for each in ("none", "int8", "w8a8")]
configs.append(EngineConfig(runner="cpu", dtype="bfloat16"))
engines = [Engine(sys.argv[1], config) for config in configs]
params = SamplingParams(max_new_tokens=1, return_hidden_states=True)
numpy.save(sys.argv[2], [e.generate([{tokens}], params)[0].hidden_states for e in engines])
"""
    settings = {"MTP_ENGINE_VECTOR_WIDTH": str(width)}
    if target == "generic CPU":
        settings |= {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", program, tmp_path, tmp_path / "states.npy"]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=300)
    expected = model.model(torch.tensor([tokens])).last_hidden_state[0].numpy()
    exact, *others = np.load(tmp_path / "states.npy")
    np.testing.assert_allclose(exact, expected, atol=2e-4)
    for rounded in others:
        assert np.linalg.norm(rounded - expected) < 0.05 * np.linalg.norm(expected)


def test_a_vector_width_that_the_kernels_lack_is_refused(tiny_folder):
    command = [sys.executable, "-m", "mtp_engine", "--port=0", f"--model={tiny_folder / 'model'}"]
    settings = os.environ | {"MTP_ENGINE_VECTOR_WIDTH": "4"}
    done = subprocess.run([*command, "--runner=cpu"], env=settings, capture_output=True, text=True)
    assert (done.returncode, "Set it to 8 or 16" in done.stderr) == (2, True)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))


def test_rope_in_the_older_config_layout(tmp_path, open_engine):
    model, tokens = tiny.save_model(tmp_path, **MODELS["rope-linear"]), tiny.prompt(30)
    scaling = {"type": "linear", "factor": 3.0}
    edit_config(tmp_path, rope_parameters=None, rope_theta=500.0, rope_scaling=scaling)
    expected = model(torch.tensor([tokens])).logits[0].numpy()
    ours = logits_in_chunks(open_engine(tmp_path), tokens, [30])
    np.testing.assert_allclose(ours, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("saved", "edit"),
    [
        ({}, {"tie_word_embeddings": True}),
        (MODELS["mistral-window"], {"layer_types": ["full_attention", "sliding_attention"]}),
    ],
)
def test_an_odd_config_is_read_as_transformers_reads_it(saved, edit, tmp_path, open_engine):
    tiny.save_model(tmp_path, **saved)
    edit_config(tmp_path, **edit)
    model, tokens = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32"), tiny.prompt(50)
    expected = model(torch.tensor([tokens])).logits[0].detach()
    ours = logits_in_chunks(open_engine(tmp_path), tokens, [50])
    np.testing.assert_allclose(ours, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "gpt2"},
            "runs llama, mistral, qwen2, qwen3, qwen3_5 models, and this is gpt2",
        ),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_act": "gelu"}, "hidden_act is gelu"),
        (rope("longrope"), "RoPE scaling longrope"),
        (rope("linear"), "lacks the key 'factor'"),
        ({"hidden_size": "wide"}, "hidden_size must be a positive whole number"),
        ({"intermediate_size": 80}, r"gate_proj.weight has shape \[75, 60\]"),
        ({"eos_token_id": "</s>"}, "eos_token_id must hold token ids"),
        ({"model_type": "mistral", "sliding_window": -1}, "sliding_window must be a positive"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "covers 1 of 2 layers"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
    ],
)
def test_a_model_that_the_cpu_runner_cannot_run_is_refused_with_the_reason(
    changes, message, tmp_path
):
    tiny.save_model(tmp_path)
    edit_config(tmp_path, **changes)
    (tmp_path / "generation_config.json").unlink()
    with pytest.raises(ModelError, match=message):
        Engine(str(tmp_path), EngineConfig(runner="cpu"))


def test_damaged_and_missing_files_are_named(tmp_path, open_engine):
    with pytest.raises(ModelError, match=r"cannot read .*config\.json"):
        open_engine(tmp_path)
    with pytest.raises(ModelError, match="neither a folder nor a model"):
        open_engine(tmp_path / "absent")
    tiny.save_model(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"model\.safetensors .* Download it again"):
        open_engine(tmp_path)


def test_fp8_weights_are_refused(tmp_path, open_engine):
    model = tiny.save_model(tmp_path)
    model.lm_head.weight.data = model.lm_head.weight.to(torch.float8_e4m3fn)
    model.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"lm_head\.weight is (F8|float8)"):
        open_engine(tmp_path)


def test_weights_that_give_nan_are_an_error_not_a_token(tmp_path, open_engine):
    model = tiny.save_model(tmp_path)
    model.model.layers[0].mlp.up_proj.weight[0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="logit of nan"):
        open_engine(tmp_path).generate([[5, 6]], SamplingParams())
