"""Write a trained layer as a draft head, in the layout of DeepSeek's MTP layers."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from mtp_engine.checkpoint import read_json
from mtp_engine.heads import HEAD_FORMAT, PROVENANCE_KEY
from mtp_engine.training.network import MtpLayer


def export(
    layer: MtpLayer,
    vocabulary: Tensor,
    target: Path,
    provenance: Mapping[str, object],
    folder: Path,
) -> None:
    shape = layer.config
    tensors = {
        f"model.layers.{shape.layers}.{name}": tensor.to(torch.bfloat16).contiguous()
        for name, tensor in layer.checkpoint_tensors().items()
    }
    tensors["d2t"] = vocabulary.sort().values - torch.arange(len(vocabulary))
    config = read_json(target / "config.json")
    config = {key: config[key] for key in _FROM_TARGET if key in config} | {
        "model_type": "llama",  # whatever the target's family, the layer has no bias or head norms
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.heads,
        "head_dim": shape.head_dim,
        "rms_norm_eps": shape.norm_eps,
        "num_nextn_predict_layers": 1,
        "draft_vocab_size": len(vocabulary),
        PROVENANCE_KEY: {"format": HEAD_FORMAT, **provenance},
    }
    (folder / "model.safetensors").write_bytes(save(tensors))  # save_file makes it owner-only
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


_FROM_TARGET = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "max_position_embeddings",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
)
