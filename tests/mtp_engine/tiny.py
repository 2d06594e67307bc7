"""Tiny random models and heads in the real checkpoint layouts, with transformers as the oracle."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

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


def randomize(module, seed=0):
    """Norm weights of 1 and biases of 0 would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(False).normal_(float("norm" in name), 0.2, generator=generator)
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
    save_head(folder, tensors, model.config.to_dict() | {"num_nextn_predict_layers": 1})
    return head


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

    def _script(self, spans):
        return [self._next(span.start + len(span.tokens), span.tokens[-1]) for span in spans]

    def _next(self, position, token):
        matching = (t for t in self.texts if t[position : position + 1] == [token])
        known = next(matching, [])[position + 1 : position + 2] or [0]
        return (known[0] + self.wrong(position + 1)) % VOCAB


def script(engine, texts, wrong=lambda position: False):
    engine._runner.head = ScriptedHead(engine._runner.head, texts, wrong)


def drain(engine):
    """Step until idle, and return each step's updates."""
    steps = []
    while engine.busy:
        steps.append(engine.step())
        assert len(steps) < 10_000, "the engine makes no progress"
    return steps
