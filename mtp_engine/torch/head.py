"""Draft heads in torch: a DeepSeek-style MTP layer or an EAGLE-3 head."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mtp_engine.checkpoint import Tensors
from mtp_engine.heads import Eagle3, HeadCheckpoint
from mtp_engine.torch.architecture import decoder_layers, for_inference, parse_config, skeleton
from mtp_engine.torch.attention import PagedCache
from mtp_engine.torch.device import Device
from mtp_engine.torch.layout import Layout


class TorchHead(nn.Module):
    """A draft head. Row i pairs a state at position i with token i + 1, and gives the next state.

    A state is projected from the target's features or, along a chain of drafts, is its own.
    """

    def __init__(self, head: HeadCheckpoint, target: Any, device: Device) -> None:
        super().__init__()
        self.cache = PagedCache(device)
        self.dtype: torch.dtype = target.dtype
        model = skeleton(parse_config(head.settings), self.dtype)
        self._config, self._norm_type = model.config, type(model.get_decoder().norm)
        self.size: int = model.config.hidden_size
        self.layer: Any = decoder_layers(model)[-1]  # as in DeepSeek's, experts if any layer has
        self.rotary = type(model.get_decoder().rotary_emb)(model.config)
        vocabulary = np.arange(self._config.vocab_size)
        self.vocabulary = nn.Buffer(
            torch.tensor(vocabulary if head.vocabulary is None else head.vocabulary)
        )

    def project(self, features: Tensor) -> Tensor:
        return features

    def forward(self, layout: Layout, tokens: Tensor, states: Tensor) -> Tensor:
        rotations = self.rotary(states, layout.positions[None])
        with self.cache.serving(layout):
            return self._advance(tokens[None], states[None], rotations)[0]

    def _advance(self, tokens: Tensor, states: Tensor, rotations: Any) -> Tensor:
        raise NotImplementedError

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits over `vocabulary`."""
        raise NotImplementedError

    def _norm(self, tensors: Tensors, name: str, size: int | None = None) -> Any:
        norm = self._norm_type(size or self.size, eps=self._config.rms_norm_eps)
        return _filled(norm.to(self.dtype), tensors.under(f"{name}."))

    def _linear(self, tensors: Tensors, name: str, outputs: int, depth: int) -> Any:
        linear = nn.Linear(depth, outputs, f"{name}.bias" in tensors, "meta", self.dtype)
        return _filled(linear, tensors.under(f"{name}."))

    def _embedding(self, tensors: Tensors, target: Any) -> Any:
        theirs, shape = target.get_input_embeddings(), (self._config.vocab_size, self.size)
        if "embed_tokens.weight" not in tensors and theirs.weight.shape == shape:
            return theirs
        table = _tensor(tensors.read("embed_tokens.weight", *shape)).to(self.dtype)
        return _shared(nn.Embedding(*shape, _weight=table), theirs)

    def _output(self, head: HeadCheckpoint, target: Any) -> Any:
        theirs = target.get_output_embeddings()
        if (own := head.read_output(theirs.in_features)) is not None:
            rows = _tensor(own).to(self.dtype)
        elif head.vocabulary is not None:
            rows = theirs.weight[self.vocabulary]
        else:
            return theirs
        output = nn.Linear(self.size, len(rows), bias=False, device="meta")
        output.weight = nn.Parameter(rows)
        return _shared(output, theirs)


class MtpHead(TorchHead):
    def __init__(self, head: HeadCheckpoint, target: Any, device: Device) -> None:
        super().__init__(head, target, device)
        tensors, size = head.layer, self.size
        _filled(self.layer, tensors)
        self.embedding = self._embedding(tensors, target)
        self.enorm, self.hnorm = self._norm(tensors, "enorm"), self._norm(tensors, "hnorm")
        self.eh_proj = self._linear(tensors, "eh_proj", size, 2 * size)
        self.norm = self._norm(tensors, "shared_head.norm")
        self.output = self._output(head, target)

    def _advance(self, tokens: Tensor, states: Tensor, rotations: Any) -> Tensor:
        pair = torch.cat([self.enorm(self.embedding(tokens)), self.hnorm(states)], -1)
        after: Tensor = self.norm(self.layer(self.eh_proj(pair), position_embeddings=rotations))
        return after

    def logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self.output(states)
        return logits


class Eagle3Head(TorchHead):
    def __init__(self, head: HeadCheckpoint, eagle3: Eagle3, target: Any, device: Device) -> None:
        super().__init__(head, target, device)
        tensors, size, self._kind = head.tensors, self.size, eagle3
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.layer.self_attn, name).out_features
            wide = nn.Linear(
                2 * size, outputs, f"self_attn.{name}.bias" in head.layer, "meta", self.dtype
            )
            setattr(self.layer.self_attn, name, wide)
        _filled(self.layer, head.layer)
        self.embedding = self._embedding(tensors, target)
        self.hidden_norm = self._norm(head.layer, "hidden_norm")
        self.norm = self._norm(tensors, "norm")
        tap_size, taps = target.config.get_text_config().hidden_size, len(eagle3.taps)
        self.input_norm = nn.Identity()
        if taps and eagle3.norm_before_fc:
            self.input_norm = self._norm(tensors, "input_norm", taps * tap_size)
        self.tap_norms = nn.ModuleList(
            self._norm(tensors, f"fc_norm.{i}", tap_size) if eagle3.norm_each_tap else nn.Identity()
            for i in range(taps)
        )
        self.fc = self._linear(tensors, "fc", size, taps * tap_size) if taps else nn.Identity()
        self.output = self._output(head, target)

    def project(self, features: Tensor) -> Tensor:
        if not self._kind.taps:
            return features
        taps = self.input_norm(features).chunk(len(self.tap_norms), -1)
        normed = [norm(tap) for norm, tap in zip(self.tap_norms, taps, strict=True)]
        states: Tensor = self.fc(torch.cat(normed, -1))
        return states

    def _advance(self, tokens: Tensor, states: Tensor, rotations: Any) -> Tensor:
        layer, normed = self.layer, self.hidden_norm(states)
        pair = torch.cat([layer.input_layernorm(self.embedding(tokens)), normed], -1)
        attended, _ = layer.self_attn(pair, position_embeddings=rotations, attention_mask=None)
        states = attended + (normed if self._kind.norm_before_residual else states)
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        after: Tensor = self.norm(states) if self._kind.norm_output else states
        return after

    def logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self.output(states if self._kind.norm_output else self.norm(states))
        return logits


def load_head(head: HeadCheckpoint, target: Any, device: Device) -> TorchHead:
    """Load a head on the host, where the target must still be."""
    kind = head.eagle3
    built = Eagle3Head(head, kind, target, device) if kind else MtpHead(head, target, device)
    ready: TorchHead = for_inference(built)
    return ready


def _shared(own: Any, theirs: Any) -> Any:
    """Reuse the target's table if equal: DeepSeek stores copies of 1.7 GiB each."""
    return theirs if torch.equal(own.weight, theirs.weight) else own


def _filled(module: nn.Module, tensors: Tensors) -> nn.Module:
    weights = {
        name: _read(tensors, name, blank.shape).to(blank.dtype)
        for name, blank in module.state_dict().items()
    }
    module.load_state_dict(weights, assign=True)
    return module


def _read(tensors: Tensors, name: str, shape: torch.Size) -> Tensor:
    """Read a tensor, stacking a checkpoint's per-expert matrices as transformers does."""
    experts, _, fused = name.rpartition(".")
    if name in tensors or not experts.endswith("experts"):
        return _tensor(tensors.read(name, *shape))
    parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
    matrices = [
        tensors.read(f"{experts}.{expert}.{part}.weight", shape[1] // len(parts), shape[2])
        for expert in range(shape[0])
        for part in parts
    ]
    return _tensor(np.concatenate(matrices)).view(shape)


def _tensor(array: NDArray[Any]) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)
