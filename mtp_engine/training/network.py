"""A DeepSeek-style MTP layer in torch, unrolled over several draft steps for training."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional

from mtp_engine.checkpoint import Tensors, read_json
from mtp_engine.heads import HEAD_FORMAT, PROVENANCE_KEY
from mtp_engine.model_config import ModelConfig
from mtp_engine.rope import rotations
from mtp_engine.training.corpus import TrainingBatch

RowPicker = Callable[[int, Tensor, Tensor], Tensor | None]
"""Given a draft step, the rows that it ran on and its states, pick those rows that go on."""


def take(values: Tensor, rows: Tensor) -> Tensor:
    """Gather values[sequence, rows[sequence]] for each sequence."""
    return values[torch.arange(len(rows), device=rows.device)[:, None], rows]


class MtpLayer(nn.Module):
    """An MTP layer without grouped KV heads: copying from the prompt needs the full width."""

    whitener: Tensor
    angles: Tensor

    def __init__(self, config: ModelConfig, positions: int) -> None:
        super().__init__()
        self.config = config
        size, width, inner = (
            config.hidden_size,
            config.heads * config.head_dim,
            config.intermediate_size,
        )
        shapes = {
            "eh_proj": (size, 2 * size),
            "q_proj": (width, size),
            "k_proj": (width, size),
            "v_proj": (width, size),
            "o_proj": (size, width),
            "gate_proj": (inner, size),
            "up_proj": (inner, size),
            "down_proj": (size, inner),
        }
        self.matrices = nn.ParameterDict(
            {name: torch.randn(shape) / shape[1] ** 0.5 for name, shape in shapes.items()}
        )
        for name in ("o_proj", "down_proj"):
            nn.init.zeros_(self.matrices[name])
        self.norms = nn.ParameterDict({name: torch.ones(size) for name in ("attn", "mlp", "out")})
        # Both inputs are dominated by a few directions. Training sees them whitened, and the
        # whitener is folded into eh_proj on export.
        self.register_buffer("whitener", torch.eye(2 * size))
        angles = torch.from_numpy(rotations(config.rope, positions))
        self.register_buffer("angles", angles, persistent=False)

    def pair(self, embedded: Tensor, states: Tensor) -> Tensor:
        return torch.cat([self._norm(embedded), self._norm(states)], -1)

    def unroll(self, batch: TrainingBatch, embedding: Tensor, pick_rows: RowPicker) -> None:
        """Draft from every reply row, then chain from the rows that `pick_rows` picks, until none.

        Step s of row i reads its own last state and the true token i + 1 + s. It attends to the
        target-fed rows up to i and to its own earlier steps, just as it will in the engine.
        """
        count, length = batch.tokens.shape
        projection = self.matrices["eh_proj"] @ self.whitener
        every = torch.arange(length, device=embedding.device).expand(count, length)
        x = functional.linear(self.pair(embedding[batch.tokens], batch.states), projection)
        normed = self._norm(x, "attn")
        keys, values = self._heads(normed, "k_proj", every), self._heads(normed, "v_proj")
        reply = slice(batch.start, -1)
        rows, x, normed = every[:, reply], x[:, reply], normed[:, reply]
        own: list[tuple[Tensor, Tensor]] = []
        while True:
            visible = batch.present[:, None] & (every[:, None] <= rows[..., None])
            queries = self._heads(normed, "q_proj", rows + len(own))
            attended = self._attend(queries, keys, values, visible, own)
            x = x + functional.linear(attended, self.matrices["o_proj"])
            states = self._norm(x + self._mlp(self._norm(x, "mlp")), "out")
            picked = pick_rows(len(own), rows, states)
            if picked is None:
                return
            rows, own = take(rows, picked), [(take(k, picked), take(v, picked)) for k, v in own]
            positions = rows + len(own) + 1
            embedded = embedding[take(batch.tokens, positions.clamp(max=length - 1))]
            x = functional.linear(self.pair(embedded, take(states, picked)), projection)
            normed = self._norm(x, "attn")
            own.append((self._heads(normed, "k_proj", positions), self._heads(normed, "v_proj")))

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return the weights under DeepSeek's names."""
        ones = torch.ones(self.config.hidden_size)
        tensors = self._by_checkpoint_name() | {
            "enorm": ones,
            "hnorm": ones.clone(),
            "eh_proj": self.matrices["eh_proj"] @ self.whitener,
        }
        return {f"{name}.weight": tensor.detach().cpu() for name, tensor in tensors.items()}

    @torch.no_grad()
    def start_from(self, saved: Tensors) -> None:
        """Load weights that `checkpoint_tensors` returned."""
        for name, weight in self._by_checkpoint_name().items():
            weight.copy_(torch.from_numpy(saved.read(f"{name}.weight", *weight.shape).astype("f4")))
        projection = self.matrices["eh_proj"]
        projection.copy_(torch.linalg.solve(self.whitener, projection, left=False))

    def _by_checkpoint_name(self) -> dict[str, Tensor]:
        return {
            "eh_proj": self.matrices["eh_proj"],
            "input_layernorm": self.norms["attn"],
            "post_attention_layernorm": self.norms["mlp"],
            "shared_head.norm": self.norms["out"],
            **{f"self_attn.{n}_proj": self.matrices[f"{n}_proj"] for n in "qkvo"},
            **{f"mlp.{n}_proj": self.matrices[f"{n}_proj"] for n in ("gate", "up", "down")},
        }

    def _norm(self, x: Tensor, name: str | None = None) -> Tensor:
        weight = self.norms[name] if name else None
        return functional.rms_norm(x.float(), x.shape[-1:], weight, self.config.norm_eps)

    def _mlp(self, x: Tensor) -> Tensor:
        gate, up = (functional.linear(x, self.matrices[n]) for n in ("gate_proj", "up_proj"))
        return functional.linear(functional.silu(gate) * up, self.matrices["down_proj"])

    def _heads(self, x: Tensor, name: str, positions: Tensor | None = None) -> Tensor:
        """Project to [sequence, row, head, head_dim], with RoPE if there are positions."""
        heads = functional.linear(x, self.matrices[name]).view(*x.shape[:2], self.config.heads, -1)
        if positions is None:
            return heads
        cos, sin = self.angles[positions][:, :, None].chunk(2, -1)
        low, high = heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def _attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        visible: Tensor,
        own: list[tuple[Tensor, Tensor]],
    ) -> Tensor:
        if not own:
            q, k, v = (part.transpose(1, 2) for part in (queries, keys, values))
            mixed = functional.scaled_dot_product_attention(q, k, v, visible[:, None])
            return mixed.transpose(1, 2).flatten(2)
        queries = queries * self.config.head_dim**-0.5
        shared = torch.einsum("bqhd,bkhd->bhqk", queries, keys).masked_fill(
            ~visible[:, None], -1e30
        )
        private = [torch.einsum("bqhd,bqhd->bhq", queries, key)[..., None] for key, _ in own]
        weights = torch.cat([*private, shared], -1).softmax(-1)
        mixed = torch.einsum("bhqk,bkhd->bqhd", weights[..., len(own) :], values)
        for index, (_, value) in enumerate(own):
            mixed = mixed + weights[..., index].transpose(1, 2)[..., None] * value
        return mixed.flatten(2)


def export(
    layer: MtpLayer,
    vocabulary: Tensor,
    target: Path,
    provenance: Mapping[str, object],
    folder: Path,
) -> None:
    """Write a trained layer as a draft head, in the layout of DeepSeek's MTP layers."""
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
