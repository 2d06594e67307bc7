"""Tiny random models and heads in the real checkpoint layouts, with transformers as the oracle."""

import itertools
import json
import os

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from mtp_engine.runner import PassCosts

DEVICE = os.environ.get("MTP_ENGINE_TEST_DEVICE", "cpu")

RUNNERS = {
    "cpu": {"runner": "cpu"},
    "torch": {
        "runner": "torch",
        "device": DEVICE,
        "dtype": "float32",
        "delayed_sampling": False,
        "threads": 1,  # torch's threads spin, which stalls a loaded machine
    },
}
VOCAB, EOS, CONTEXT = 101, 2, 160
# No size is a multiple of a vector's width, so every kernel meets its remainder.
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 60,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": CONTEXT,
    "eos_token_id": EOS,
    "bos_token_id": 1,
    "pad_token_id": None,
}
# Every feature of R1's config.json. torch's kernel for experts needs sizes of whole 16 bytes.
DEEPSEEK = {
    "family": "deepseek_v3",
    "hidden_size": 48,
    "num_key_value_heads": 6,
    "head_dim": 4,
    "q_lora_rank": 20,
    "kv_lora_rank": 14,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 10,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 4.0,
        "original_max_position_embeddings": 40,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
QWEN = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 35,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [1, 1, 1]},
    "tie_word_embeddings": True,
}
_QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


def randomize(module, seed=0):
    """Norm weights of 1 and biases of 0 would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(False).normal_(float("norm" in name), 0.2, generator=generator)
    for name, buffer in module.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2, generator=generator)
    return module.eval()


def save_model(folder, family="llama", dtype=torch.float32, shard="1GB", **settings):
    """Save a model, and return it in float32 with the values that were saved."""
    config = AutoConfig.for_model(family, **SHAPE | settings)
    model = randomize(AutoModelForCausalLM.from_config(config))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder, max_shard_size=shard)
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    return model


def save_head(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def save_mtp_head(folder, model):
    """Save transformers' own MTP module under DeepSeek's names, and return it."""
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    head = MtpModel(model, 1).eval()
    model.load_state_dict(weights)
    layer = randomize(head.layers[0], seed=1)
    prefix = f"model.layers.{model.config.num_hidden_layers}."
    tensors = {
        prefix + name.replace("mtp_block.", "").replace("post_norm", "shared_head.norm"): tensor
        for name, tensor in layer.state_dict().items()
    }
    for expert, both in enumerate(tensors.pop(f"{prefix}mlp.experts.gate_up_proj", ())):
        for name, weight in zip(("gate", "up"), both.chunk(2), strict=True):
            tensors[f"{prefix}mlp.experts.{expert}.{name}_proj.weight"] = weight.clone()
    for expert, weight in enumerate(tensors.pop(f"{prefix}mlp.experts.down_proj", ())):
        tensors[f"{prefix}mlp.experts.{expert}.down_proj.weight"] = weight.clone()
    save_head(folder, tensors, model.config.to_dict() | {"num_nextn_predict_layers": 1})
    return head


def save_model_with_mtp_layer(folder, **settings):
    """In one checkpoint, as DeepSeek publishes them. Return both modules."""
    model, path = save_model(folder, **settings), folder / "model.safetensors"
    prefix = f"model.layers.{model.config.num_hidden_layers}."
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | {
        f"{prefix}embed_tokens.weight": model.model.embed_tokens.weight.clone(),
        f"{prefix}shared_head.head.weight": model.lm_head.weight.clone(),
    }
    head = save_mtp_head(folder, model)
    save_file(tensors | load_file(path), folder / "joined", {"format": "pt"})
    (folder / "joined").replace(path)
    return model, head


def save_qwen(folder, family="qwen3_5", dtype=torch.float32, **settings):
    """Save Qwen3.5 as published: within a multimodal model, with `mtp.*`, in an oddly named shard.

    Return the text model and the head.
    """
    text = SHAPE | QWEN | settings
    tied = text["tie_word_embeddings"]
    config = AutoConfig.for_model(family, text_config=text, tie_word_embeddings=tied)
    folder.mkdir(exist_ok=True)
    config.to_json_file(folder / "config.json")
    config.text_config.num_mtp_layers, config.text_config.mtp_layer_types = 1, ["full_attention"]
    model = AutoModelForCausalLM.from_config(config.text_config)
    head = MtpModel(model, 1).eval()
    layer = randomize(head.layers[0], seed=1)
    for name, parameter in [*randomize(model).named_parameters(), *layer.named_parameters()]:
        if name.endswith("A_log"):  # some heads must remember for long
            parameter += torch.linspace(-5, 1, len(parameter))
        if "norm" in name and "linear_attn" not in name:  # these multiply by 1 + weight
            parameter -= 1
        parameter.copy_(parameter.to(dtype))
    tensors = {"model.visual.merger.norm.weight": torch.ones(4)}
    for name, tensor in model.named_parameters():
        tensors[name.replace("model.", "model.language_model.")] = tensor
    for name, tensor in layer.state_dict().items():
        first, _, rest = name.partition(".")
        tensors[f"mtp.{_QWEN_NAMES[first]}.{rest}"] = tensor
    shard = "model.safetensors-00001-of-00001.safetensors"
    save_file({name: t.to(dtype) for name, t in tensors.items()}, folder / shard, {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, shard)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return model, head


def prompt(length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCAB, (length,), generator=generator).tolist()


class ScriptedHead:
    """Runs the real head, but drafts known replies, with a mistake wherever `wrong` says so."""

    def __init__(self, head, texts, wrong=lambda position: False):
        self.head, self.texts, self.wrong = head, texts, wrong
        self.ingest = head.ingest

    def draft(self, spans, features):
        return self._script(spans), self.head.draft(spans, features)[1]

    def chain(self, spans, states):
        return self._script(spans), self.head.chain(spans, states)[1]

    def guesses(self, output, temperature, least):
        """Where `wrong` says so, the known token is only the second guess."""
        first = self._drafts[output]
        return {(first + 1) % VOCAB: 0.15, (first - 1) % VOCAB: 0.35, first: 0.5}

    def _script(self, spans):
        self._drafts = []
        for tokens, start, _, outputs, masks in spans:
            for row in range(len(tokens) - outputs, len(tokens)):
                position = start + row + 1 - (masks[row].bit_count() if masks else 0)
                self._drafts.append(scripted_draft(self.texts, self.wrong, position, tokens[row]))
        return self._drafts


def scripted_draft(texts, wrong, position, token):
    matching = (text for text in texts if text[position : position + 1] == [token])
    known = next(matching, [])[position + 1 : position + 2] or [0]
    return (known[0] + wrong(position + 1)) % VOCAB


def fix_costs(monkeypatch, row=0.01, head=0.001):
    """Make the shapes of trees independent of this machine's speed."""
    costs = PassCosts([1, 101], [1, 1 + 100 * row], head)
    monkeypatch.setattr("mtp_engine.cpu.runner.measure_costs", lambda runner: costs)


def script(engine, texts, wrong=lambda position: False):
    if engine.config.runner == "cpu":
        engine._runner.head = ScriptedHead(engine._runner.head, texts, wrong)
        return
    drafter = engine._worker._drafter
    write = drafter._write

    def write_scripted(seq_slots, positions, tokens):
        ends = torch.stack([positions - 1, drafter._text[seq_slots, positions - 1]], 1).tolist()
        drafts = [scripted_draft(texts, wrong, *end) for end in ends]
        return write(seq_slots, positions, tokens.new_tensor(drafts))

    drafter._write = write_scripted


def watch_passes(engine, watch):
    """Before each pass of the target, call `watch` with each sequence's start and its tokens."""
    forward = engine._runner.forward

    def on_cpu(spans):
        watch([(span.start, list(span.tokens)) for span in spans])
        return forward(spans)

    def in_torch(layout, tokens, outputs):
        bounds = itertools.pairwise(layout.first_rows)
        watch([(int(layout.positions[a]), tokens[a:b].tolist()) for a, b in bounds])
        return forward(layout, tokens, outputs)

    engine._runner.forward = on_cpu if engine.config.runner == "cpu" else in_torch


def watch_drafts(engine, watch):
    """Call `watch` with each text that the target is to judge, and the drafts after it."""
    worker = engine._worker
    plans, texts = [], {}

    def noting(plan):
        plans.append(plan)
        return worker(plan)

    def on_pass(spans):
        live = [work for work in plans[-1] if len(work.track.tokens) < work.track.limit]
        if engine.config.runner == "torch":
            live.sort(key=lambda work: (work.reads + work.drafts, work.most_cached))
        for work, (start, tokens) in zip(live, spans, strict=True):
            known = work.track.tokens  # a hit in the prefix cache skips the first of them
            text = texts[work.request_id] = texts.get(work.request_id, known)[:start] + tokens
            drafts = text[start + work.reads : work.track.limit - 1]
            if drafts and len(tokens) > work.reads:
                watch(text[: start + work.reads], drafts)

    engine._worker = noting
    watch_passes(engine, on_pass)


def drain(engine):
    """Step until idle, and return each step's updates."""
    steps = []
    while engine.busy:
        steps.append(engine.step())
        assert len(steps) < 10_000, "the engine makes no progress"
    return steps
