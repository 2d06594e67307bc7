"""Draft logits against torch. Right text proves nothing here: a broken head gives it too."""

import functools
import json
import re
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from transformers.cache_utils import MtpCache
from transformers.models.llama import modeling_llama as llama

from mtp_engine import ModelError, SamplingParams
from mtp_engine.checkpoint import Tensors
from mtp_engine.heads import read_head
from mtp_engine.model_config import read_model_config
from tests.mtp_engine import tiny

PROMPT = tiny.prompt(37)
PARAMS = SamplingParams(max_new_tokens=24, ignore_eos=True)


def mtp_oracle(model, head):
    def logits(text, chain):
        states = model.model(torch.tensor([text[:-1]])).last_hidden_state
        tokens, positions = torch.tensor([text[1:]]), torch.arange(1, len(text))[None]
        cache = MtpCache(config=model.config.get_mtp_config())
        for draft in [*chain, None]:
            states = head.forward_layer(0, states, positions, cache, input_ids=tokens)[:, -1:]
            if draft is None:
                return model.lm_head(states)[0, 0]
            tokens, positions = torch.tensor([[draft]]), positions[:, -1:] + 1

    return logits


class Eagle3(nn.Module):
    """From transformers' Llama parts. It keeps no cache, and recomputes every row."""

    def __init__(self, model, taps, variant):
        super().__init__()
        config, size = model.config, model.config.hidden_size
        self.taps, self.variant, self.target = taps, variant, [model]
        self.states_of = functools.cache(
            lambda *text: model(torch.tensor([text]), output_hidden_states=True).hidden_states
        )

        def norm(width=size):
            return llama.LlamaRMSNorm(width, config.rms_norm_eps)

        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * size, outputs, bias=False))
        layer.hidden_norm, self.norm, self.input_norm = norm(), norm(), norm(3 * size)
        self.fc_norm = nn.ModuleList(norm() for _ in taps)
        self.fc = nn.Linear(3 * size, size, bias=variant == "fc_norm")
        self.lm_head = nn.Linear(size, 40, bias=False)
        self.register_buffer("d2t", torch.arange(40) + 3)
        tiny.randomize(self, seed=2)
        if variant not in ("fc_norm", "aux_norms"):
            del self.fc_norm
        if variant not in ("norm_before_fc", "no_lm_head"):
            del self.input_norm
        if variant == "no_lm_head":
            del self.lm_head

    def forward(self, text, chain):
        [model], layer = self.target, self.midlayer
        states = self.states_of(*text[:-1])
        tapped = [states[tap] for tap in self.taps]
        if hasattr(self, "fc_norm"):
            tapped = [norm(state) for norm, state in zip(self.fc_norm, tapped, strict=True)]
        fed = states[-1]  # after the final norm
        if tapped:
            fed = self.fc(getattr(self, "input_norm", nn.Identity())(torch.cat(tapped, -1)))
        for count in range(len(chain) + 1):
            embedded = model.model.embed_tokens(torch.tensor([text[1:] + chain[:count]]))
            normed, rows = layer.hidden_norm(fed), fed.shape[1]
            attended, _ = layer.self_attn(
                torch.cat([layer.input_layernorm(embedded), normed], -1),
                position_embeddings=model.model.rotary_emb(fed, torch.arange(rows)[None]),
                attention_mask=torch.full((1, 1, rows, rows), -torch.inf).triu(1),
            )
            y = attended + (normed if self.variant == "norm_before_residual" else fed)
            y = (y + layer.mlp(layer.post_attention_layernorm(y)))[:, -1:]
            fed = torch.cat([fed, self.norm(y) if self.variant == "norm_output" else y], 1)
        if self.variant == "no_lm_head":
            return model.lm_head(self.norm(y))[0, 0, torch.arange(40) + self.d2t]
        return self.lm_head(self.norm(y))[0, 0]


def record_draft_logits(engine):
    head, recorded = engine._runner.head, []
    name = "_likeliest" if engine.config.runner == "cpu" else "logits"
    method = getattr(head, name)

    def recording(argument):
        result = method(argument)
        recorded.append(head.logits[0].copy() if name == "_likeliest" else result[0].cpu())
        return result

    setattr(head, name, recording)
    return recorded


def check_draft_logits(open_engine, folder, oracle, steps=3, **options):
    """Generate with accepted runs of every length, and compare each draft's logits."""
    plain = open_engine(folder / "model", speculative_steps=0)
    text = PROMPT + plain.generate([PROMPT], PARAMS)[0].token_ids
    engine = open_engine(folder / "model", speculative_steps=steps, prefill_chunk=7, **options)
    logits, guesses = record_draft_logits(engine), []
    tiny.script(engine, [text], wrong=lambda position: position - 37 in (1, 3, 6, 12, 13, 20, 30))
    tiny.watch_drafts(
        engine,
        lambda known, drafts: guesses.extend((known, drafts[:i]) for i in range(len(drafts))),
    )
    engine.submit(PROMPT, PARAMS)
    runs = [update.token_ids for step in tiny.drain(engine) for update in step]
    assert [token for run in runs for token in run] == text[len(PROMPT) :]
    assert {len(run) for run in runs[1:]} == {1, 2, 3, 4}
    assert len(logits) > 20
    for (known, chain), ours in zip(guesses, logits, strict=True):
        np.testing.assert_allclose(ours, oracle(known, chain), atol=5e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("max_batch_size", [1, 64])  # 1: the prompt exceeds the head's buffers
def test_mtp_logits_match_transformers(family, max_batch_size, tmp_path, open_engine):
    model = tiny.save_model(tmp_path / "model", family)
    oracle = mtp_oracle(model, tiny.save_mtp_head(tmp_path / "head", model))
    head = str(tmp_path / "head")
    check_draft_logits(
        open_engine, tmp_path, oracle, draft_head=head, max_batch_size=max_batch_size
    )


def test_an_mtp_layer_in_the_checkpoint_is_found(tmp_path, open_engine):
    oracle = mtp_oracle(*tiny.save_model_with_mtp_layer(tmp_path / "model"))
    check_draft_logits(open_engine, tmp_path, oracle)


@pytest.mark.parametrize("runner", ["torch"])
def test_the_logits_of_deepseeks_own_mtp_layer_match_transformers(tmp_path, open_engine):
    oracle = mtp_oracle(*tiny.save_model_with_mtp_layer(tmp_path / "model", **tiny.DEEPSEEK))
    check_draft_logits(open_engine, tmp_path, oracle)


TAP_KEY = "eagle_aux_hidden_state_layer_ids"


@pytest.mark.parametrize(
    ("variant", "taps", "settings", "layer"),
    [
        ("plain", (2, 4, 5), {}, "midlayer."),
        ("vllm_taps", (0, 1, 7), {TAP_KEY: [0, 1, 7]}, "layers.0."),
        ("sglang_taps", (1, 2, 7), {"eagle_config": {TAP_KEY: [0, 1, 6]}}, "midlayer."),
        ("norm_output", (2, 4, 5), {}, "layers.0."),
        ("norm_before_fc", (2, 4, 5), {}, "layers.0."),
        ("fc_norm", (2, 4, 5), {}, "midlayer."),
        ("norm_before_residual", (2, 4, 5), {}, "layers.0."),
        ("no_lm_head", (2, 4, 5), {"eagle_config": {"norm_before_fc": True}}, "layers.0."),
        ("aux_norms", (2, 4, 5), {"use_aux_norm": True}, "midlayer."),
        ("no_taps", (), {"eagle_config": {"use_aux_hidden_state": False}}, "layers.0."),
    ],
)
def test_eagle3_logits_match_torch(variant, taps, settings, layer, tmp_path, open_engine):
    model = tiny.save_model(tmp_path / "model", num_hidden_layers=8)
    oracle = Eagle3(model, taps, variant)
    config = model.config.to_dict() | {"num_hidden_layers": 1}
    if variant == "norm_before_residual":  # as speculators writes it
        config = {"transformer_layer_config": config}
    tensors = {name.replace("midlayer.", layer): t for name, t in oracle.state_dict().items()}
    for index, name in enumerate(["low", "mid", "high"] * (variant == "aux_norms")):
        tensors[f"aux_norm_{name}.weight"] = tensors.pop(f"fc_norm.{index}.weight")
    tiny.save_head(tmp_path / "head", tensors, config | settings | {variant: True})
    if variant == "plain":  # as EAGLE's authors publish theirs
        (tmp_path / "head/model.safetensors").unlink()
        torch.save(tensors, tmp_path / "head/pytorch_model.bin")
    check_draft_logits(open_engine, tmp_path, oracle, draft_head=str(tmp_path / "head"))

    engine = open_engine(tmp_path / "model", draft_head=str(tmp_path / "head"), draft_tree=0)
    assert engine.config.draft_layers == (taps or None)
    drafted = []
    tiny.watch_drafts(engine, lambda known, drafts: drafted.append(drafts))
    first = engine.generate([PROMPT], SamplingParams(max_new_tokens=3))[0].token_ids[0]
    best = int(oracle([*PROMPT, first], []).argmax())
    assert drafted[0] == [best + int(oracle.d2t[best])]

    by_threads = []
    for threads in (1, None):  # a prompt this long is shared out by rows
        options = {"draft_head": str(tmp_path / "head"), "speculative_steps": 1, "threads": threads}
        engine = open_engine(tmp_path / "model", **options)
        by_threads.append(record_draft_logits(engine))
        engine.generate([tiny.prompt(110)], PARAMS)
    assert by_threads[0]
    np.testing.assert_array_equal(*by_threads)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 66}, "another model: it reads states of size 66, and this model's are 60"),
        ({"vocab_size": 200}, "another model: it knows 200 tokens, and this model 101"),
        (
            {"loadgen_harness": {"format": 1, "target_fingerprint": "0", "target_model": "twin"}},
            "another model: it was trained on twin",
        ),
        ({"num_hidden_layers": 30}, "another model: it follows 30 layers, and this model has 2"),
        ({"loadgen_harness": {"format": 2}}, "not in head format 1"),
        ({"model_type": "deepseek_v3"}, "this is deepseek_v3|lacks the tensor .*q_a_proj"),
    ],
)
def test_a_head_for_another_model_is_refused(changes, message, tiny_engine, tiny_folder, tmp_path):
    config = shutil.copytree(tiny_folder / "head", tmp_path / "head") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ModelError, match=message):
        tiny_engine(draft_head=str(config.parent), speculative_steps=3)


@pytest.fixture(scope="module")
def eagle3(tmp_path_factory):
    """A folder with a model of 8 layers, the model, and a head's tensors and config."""
    folder = tmp_path_factory.mktemp("eagle3")
    model = tiny.save_model(folder, num_hidden_layers=8)
    tensors = Eagle3(model, (2, 4, 5), "plain").state_dict()
    return folder, model, tensors, model.config.to_dict() | {"num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("model", "ids", "taps"),
    [
        ({"num_hidden_layers": 36}, [1, 17, 32], (2, 18, 33)),  # gpt-oss-120b-Eagle3-long-context
        ({"num_hidden_layers": 36}, [24, 30, 36], (24, 30, 36)),  # gpt-oss-120b-Eagle3-v3
        ({"num_hidden_layers": 36}, [2, 18, 33], (2, 18, 33)),
        ({"num_hidden_layers": 36}, [3, 20, 30], (4, 21, 31)),
        ({"num_hidden_layers": 61, "kv_lora_rank": 512}, [1, 29, 57], (2, 30, 58)),
        ({"num_hidden_layers": 61, "kv_lora_rank": 512}, [3, 31, 59], (3, 31, 59)),
    ],
)
def test_layer_ids_follow_the_publishers_convention(model, ids, taps, eagle3, tmp_path):
    _, _, tensors, config = eagle3
    tiny.save_head(tmp_path / "head", tensors, config | {"eagle_config": {TAP_KEY: ids}})
    (tmp_path / "config.json").write_text(json.dumps(config | model))
    head = read_head(tmp_path / "head", read_model_config(tmp_path), Tensors(tmp_path, {}))
    assert head.eagle3.taps == taps


def test_a_flag_overrides_the_layer_ids(eagle3, tmp_path, open_engine, tiny_engine):
    folder, model, tensors, config = eagle3
    (tmp_path / "model").symlink_to(folder)
    tiny.save_head(tmp_path / "head", tensors, config | {TAP_KEY: [1, 2, 3]})
    oracle, head = Eagle3(model, (0, 3, 6), "plain"), str(tmp_path / "head")
    check_draft_logits(open_engine, tmp_path, oracle, draft_head=head, draft_layers=(0, 3, 6))
    with pytest.raises(ModelError, match="--draft-layers is for an EAGLE-3 head"):
        tiny_engine(speculative_steps=3, draft_layers=(0, 1))
    with pytest.raises(ModelError, match="--draft-vocab-size is for a draft head with no vocab"):
        open_engine(folder, draft_head=head, draft_vocab_size=10)


@pytest.mark.parametrize("name", ["input_norm.weight", "midlayer.self_attn.q_norm.weight"])
def test_a_head_with_a_tensor_that_would_go_unused_is_refused(name, eagle3, tmp_path, open_engine):
    folder, _, tensors, config = eagle3
    harmless = {"t2d": torch.ones(tiny.VOCAB, dtype=torch.bool)}
    tiny.save_head(tmp_path, tensors | harmless, config)
    assert open_engine(folder, draft_head=str(tmp_path), draft_tree=0).speculative_steps == 3
    tiny.save_head(tmp_path, tensors | harmless | {name: torch.ones(10)}, config)
    with pytest.raises(ModelError, match=f"has the tensor {name}, which the engine would not use"):
        open_engine(folder, draft_head=str(tmp_path))


def test_an_mtp_layer_can_draft_among_fewer_tokens(tmp_path, open_engine):
    whole = mtp_oracle(*tiny.save_model_with_mtp_layer(tmp_path / "model"))
    kept = [*range(35), *range(tiny.VOCAB - 5, tiny.VOCAB)]
    check_draft_logits(open_engine, tmp_path, lambda *text: whole(*text)[kept], draft_vocab_size=40)


@pytest.mark.parametrize(
    "name", ["model.mtp_block.0.mlp.up_proj.weight", "model.layers.2.x.weight"]
)
def test_an_mtp_layer_that_cannot_be_used_is_named(name, tmp_path, open_engine):
    model = tiny.save_model(tmp_path)
    tiny.save_head(tmp_path, model.state_dict() | {name: torch.ones(3)}, model.config.to_dict())
    message = f"this model has an MTP layer that the engine cannot use ({name})"
    assert open_engine(tmp_path).warnings == [message]
    assert open_engine(tmp_path, speculative_steps=0).warnings == []
    with pytest.raises(ModelError, match=re.escape(message)):
        open_engine(tmp_path, speculative_steps=2)


def test_speculation_needs_a_head(tiny_engine, tiny_folder):
    with pytest.raises(ModelError, match="has no draft head"):
        tiny_engine(draft_head=None, speculative_steps=3)
    with pytest.raises(ModelError, match="is not a draft head"):
        tiny_engine(draft_head=str(tiny_folder / "model"), speculative_steps=3)
    assert tiny_engine(draft_head=None, speculative_steps=None).config.speculative_steps == 0
