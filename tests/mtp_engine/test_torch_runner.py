"""What only the torch runner does. The rest of this folder runs on both."""

import json
import threading

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from mtp_engine import ModelError, SamplingParams, types
from mtp_engine.torch import attention, layout, loader
from mtp_engine.torch.device import Device
from tests.mtp_engine import tiny

PROMPTS = [tiny.prompt(length, seed=length) for length in (41, 3, 18)]
GREEDY = SamplingParams(max_new_tokens=12, ignore_eos=True, logprobs=0)
EXPERTS = {"hidden_size": 48, "intermediate_size": 16, "num_local_experts": 4, "head_dim": 8}
MODELS = {
    "learned positions": {"family": "gpt2"},
    "capped scores": {
        "family": "gemma2", "sliding_window": 7, "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
    },
    "sinks": {"family": "gpt_oss", "sliding_window": 7, "num_experts_per_tok": 2, **EXPERTS},
    "a window only in the mask": {"family": "phimoe", "sliding_window": 7, **EXPERTS},
    "partial rotation": {"family": "gpt_neox", "rotary_pct": 0.4},
    "latents": tiny.DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False},
}  # fmt: skip


@pytest.fixture
def runner():
    return "torch"


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    return folder, tiny.save_model_with_mtp_layer(folder, **tiny.DEEPSEEK)[0]


def logprobs_of(model, prompt, reply):
    logits = model(torch.tensor([prompt + reply[:-1]]), use_cache=False).logits[0, -len(reply) :]
    return logits.log_softmax(-1)


def check_replies(model, ends):
    for prompt, end in zip(PROMPTS, ends, strict=True):
        best = logprobs_of(model, prompt, end.token_ids).max(-1)
        assert end.token_ids == best.indices.tolist()
        np.testing.assert_allclose([each.chosen for each in end.logprobs], best.values, atol=2e-4)


@pytest.mark.parametrize("name", MODELS)
def test_other_architectures_match_transformers(name, tmp_path, open_engine):
    model = tiny.save_model(tmp_path, **MODELS[name])
    model.set_attn_implementation("eager")
    check_replies(model, open_engine(tmp_path, prefill_chunk=25).generate(PROMPTS, GREEDY))


@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("steps", [0, 3])
def test_deepseek_matches_transformers(deepseek, open_engine, steps, delayed):
    folder, model = deepseek
    engine = open_engine(folder, speculative_steps=steps, delayed_sampling=delayed)
    ends = engine.generate(PROMPTS, GREEDY)
    check_replies(model, ends)
    assert [len(end.drafted) for end in ends] == [steps] * 3
    assert engine.config.draft_head == (str(folder) if steps else None)


def test_attention_in_small_pieces_gives_the_same(deepseek, open_engine, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SCORES", 20 * 48)
    monkeypatch.setattr(layout, "_BATCH_PAGES_ON_CPU", 4)
    folder, model = deepseek
    check_replies(model, open_engine(folder, speculative_steps=2).generate(PROMPTS, GREEDY))


@pytest.mark.parametrize(("dtype", "error"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_16_bit_arithmetic_stays_close(dtype, error, deepseek, open_engine):
    """The median, since a token that rounds its way to another expert can be far off."""
    folder, model = deepseek
    engine = open_engine(folder, dtype=dtype, speculative_steps=3)
    errors = [
        abs(ours.chosen - float(row[token]))
        for prompt, end in zip(PROMPTS, engine.generate(PROMPTS, GREEDY), strict=True)
        for ours, token, row in zip(
            end.logprobs, end.token_ids, logprobs_of(model, prompt, end.token_ids), strict=True
        )
    ]
    assert engine.config.dtype == dtype
    assert 2e-5 < np.median(errors) < error


def submit_every_kind(engine):
    engine.submit(PROMPTS[0], SamplingParams(max_new_tokens=3, return_hidden_states=True))
    engine.submit(PROMPTS[1], SamplingParams(max_new_tokens=4, temperature=1, min_new_tokens=4))
    engine.submit(PROMPTS[2], SamplingParams(max_new_tokens=5, temperature=1, top_k=5, logprobs=2))


class StrayTensors(TorchDispatchMode):
    """Notes each operation that meets a tensor of the host, other than to upload it."""

    def __init__(self):
        super().__init__()
        self.operations, self.strays = 0, set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        tensors = [t for t in tree_leaves([arguments, keywords, result]) if torch.is_tensor(t)]
        is_upload = operation.overloadpacket.__name__ in ("lift_fresh", "to", "_to_copy")
        if not is_upload and not all(tensor.is_meta for tensor in tensors):
            self.strays.add(str(operation))
        self.operations += 1
        return result


class BlindDevice(Device):
    """Its tensors have no values, so any read but `download` raises."""

    def free_memory(self):
        return 2**30

    def download(self, tensors):
        kinds = {name: "f" if t.is_floating_point() else "i" for name, t in tensors.items()}
        return lambda: {name: np.zeros(t.shape, kinds[name]) for name, t in tensors.items()}


@pytest.mark.parametrize(
    "settings",
    [
        tiny.DEEPSEEK,
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 2.0}},
        None,
    ],
    ids=["deepseek", "llama", "qwen3.5"],
)
def test_launching_a_step_reads_nothing_and_leaves_nothing_on_the_host(
    settings, tmp_path, open_engine, monkeypatch
):
    tiny.save_model_with_mtp_layer(tmp_path, **settings) if settings else tiny.save_qwen(tmp_path)
    monkeypatch.setattr(loader, "open_device", lambda name: BlindDevice("meta"))
    monkeypatch.setattr(types, "DEVICES", ["meta", tiny.DEVICE])
    engine = open_engine(tmp_path, dtype="bfloat16", speculative_steps=2, prompt_lookup=True)
    submit_every_kind(engine)
    with StrayTensors() as seen:
        assert len(tiny.drain(engine)) == 5
    assert seen.operations > 1000
    assert not seen.strays


@pytest.mark.parametrize("steps", [0, 3])
def test_delayed_sampling_reads_once_a_step_and_no_launch_waits_for_it(tiny_engine, steps):
    engine = tiny_engine(speculative_steps=steps, delayed_sampling=True)
    device, worker = engine._runner.device, engine._worker
    download, launched, reads, downloads = device.download, threading.Semaphore(0), [], []

    def launch(plan):
        result = worker(plan)
        launched.release()
        return result

    def held_download(tensors):
        read, step = download(tensors), len(downloads)
        downloads.append(step)

        def held_read():
            for _ in range(1 if reads else 2):
                assert launched.acquire(timeout=60), "the next launch waits for this read"
            reads.append(step)
            return read()

        return held_read

    device.download, engine._worker = held_download, launch
    engine.submit(PROMPTS[0], SamplingParams(max_new_tokens=30, temperature=1, ignore_eos=True))
    end = tiny.drain(engine)[-1][0].completion
    assert reads == list(range(1 + end.decode_steps))


def test_the_cache_is_sized_from_free_memory_and_holds_latents(deepseek, open_engine, monkeypatch):
    folder, model = deepseek
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    page = 2 * 16 * (14 + 4) * 4  # layers, tokens, a latent and its rotary part, bytes
    monkeypatch.setattr(Device, "free_memory", lambda self: weights + 10 * page)
    engine = open_engine(folder, speculative_steps=0)
    assert engine.context_length == engine.config.cache_tokens
    assert engine.config.cache_tokens == 16 * 5


def test_glms_latent_attention_caches_only_latents(tmp_path, open_engine):
    model = tiny.save_model(tmp_path, **tiny.DEEPSEEK | {"family": "glm4_moe_lite"})
    engine = open_engine(tmp_path)
    check_replies(model, engine.generate(PROMPTS, GREEDY))
    assert engine._runner._cache.page_bytes == 2 * 16 * (14 + 4) * 4


@pytest.mark.parametrize(("spare", "left"), [(60, 12), (5, 2), (1, 0.5)])
def test_a_gpu_that_is_nearly_full_keeps_room_for_a_step(spare, left):
    assert spare * (1 - Device("cuda").cache_share(spare * 2**30)) == pytest.approx(left)


@pytest.fixture
def pretend_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    monkeypatch.setattr(torch, "ones", lambda *size, device=None: torch.empty(*size).fill_(1))
    torch.backends.cuda.enable_cudnn_sdp(True)


def test_attention_does_not_go_to_cudnn(pretend_cuda):
    loader.open_device("cuda")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_gpu_that_is_too_small_or_busy_is_refused_with_the_way_back(
    pretend_cuda, tiny_engine, monkeypatch
):
    def busy(*size, device):
        raise RuntimeError("CUDA error: all CUDA-capable devices are busy\nCompile with ...")

    monkeypatch.setattr(Device, "free_memory", lambda self: 1000)
    with pytest.raises(ModelError, match="smaller model, or --device cpu"):
        tiny_engine(device="cuda")
    monkeypatch.setattr(torch, "ones", busy)
    with pytest.raises(ValueError, match=r"are busy\)\. Free it, .* --device cpu"):
        tiny_engine(device="cuda")


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("deepseek_v3", {}, r"takes 2,\d{3}\.\d GiB or more, .* vLLM or SGLang"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8"}}, r"\(fp8\).* vLLM"),
        ("t5", {}, "t5 is not a decoder-only language model"),
        ("qwen3_next", {}, "has layers of linear_attention"),
        ("bloom", {}, "does not use transformers' pluggable attention"),
        ("moshi", {}, "moshi gives other logits"),
        ("llama", {"model_type": "kimi_k9"}, "does not know the model_type kimi_k9"),
        ("gpt2", {"n_embd": "wide"}, "n_embd"),
    ],
)
def test_config_json_alone_is_enough_for_a_refusal(
    family, settings, message, tmp_path, open_engine
):
    (tmp_path / "config.json").write_text(
        json.dumps(AutoConfig.for_model(family).to_dict() | settings)
    )
    with pytest.raises(ModelError, match=message):
        open_engine(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bert", {}, "its attention is not causal"),
        ("doge", {}, "its attention needs a mask of its own"),
        ("llama", {"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2"),
        ("llama", {"intermediate_size": 80}, r"down_proj.weight has shape \[60, 75\]"),
    ],
)
def test_other_faults_are_found_before_any_request(family, changes, message, tmp_path, open_engine):
    config = tiny.save_model(tmp_path, family).config.to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(ModelError, match=message):
        open_engine(tmp_path)


def test_running_out_of_memory_is_an_error_with_a_remedy(tiny_engine):
    def overflow(spans):
        raise torch.OutOfMemoryError

    engine = tiny_engine()
    tiny.watch_passes(engine, overflow)
    with pytest.raises(ModelError, match=r"out of memory\. Lower --max-batch-size"):
        engine.generate(PROMPTS)
