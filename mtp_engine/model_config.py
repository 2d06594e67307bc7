"""A model's outline, and the whole shape of one that the cpu runner has, from its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_engine.checkpoint import GENERATION, TOKENIZER_FILES, Tensors, names_stop_tokens, read_json
from mtp_engine.rope import Rope, read_rope
from mtp_engine.types import Floats, ModelError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5")
RECIPES = (
    "docs/backends.md has recipes for vLLM or SGLang, which run more models, and on many GPUs."
)


class CpuRunnerLacks(ModelError):
    """The model may be valid, but the cpu runner does not have its architecture."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Outline:
    """All that the engine and a draft head need to know of a model."""

    vocab_size: int
    hidden_size: int
    layers: int
    max_positions: int
    eos_token_ids: frozenset[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaShape:
    """The shape of a model's Gated DeltaNet layers, which keep a state in place of a KV cache."""

    layers: frozenset[int]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """The length of the convolution."""

    @property
    def group(self) -> int:
        """Value heads per key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """The size of a token's queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelConfig(Outline):
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]
    """By layer: how many positions it attends to, or None for all."""
    delta: DeltaShape | None
    qk_norm: bool
    gated_attention: bool
    norm_eps: float
    norm_offset: float
    """What is added to a stored norm weight."""
    rope: Rope
    tied_embeddings: bool

    @property
    def least_parameters(self) -> int:
        """Count the parameters of the matrices, a lower bound on the total."""
        attention = ((2 + self.gated_attention) * self.heads + 2 * self.kv_heads) * self.head_dim
        rows = self.attention_layers * attention + self.layers * 3 * self.intermediate_size
        if delta := self.delta:
            rows += len(delta.layers) * (delta.channels + 2 * delta.value_heads * delta.value_dim)
        tables = 1 if self.tied_embeddings else 2
        return self.hidden_size * (rows + tables * self.vocab_size)

    @property
    def attention_layers(self) -> int:
        return self.layers - (len(self.delta.layers) if self.delta else 0)

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.heads // self.kv_heads


def text_settings(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text model's part of Qwen3.5's multimodal config.json, and any other whole."""
    family, text = str(raw.get("model_type")), raw.get("text_config")
    if not (family.startswith("qwen3_5") and isinstance(text, dict)):
        return dict(raw)
    tied = bool(raw.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    return text | {"model_type": f"{family}_text", "tie_word_embeddings": tied}


def text_tensors(tensors: Tensors) -> Tensors:
    """Give a multimodal checkpoint's text model the names that it would have alone."""
    nested = "model.language_model."
    return tensors.renaming({"model.": nested}) if tensors.under(nested).names() else tensors


def read_norm(config: ModelConfig, tensors: Tensors, name: str, size: int | None = None) -> Floats:
    """Read what an RMS norm multiplies by."""
    weight = tensors.vector(f"{name}.weight", size or config.hidden_size)
    return weight + np.float32(config.norm_offset)


def read_tables(config: ModelConfig, tensors: Tensors) -> tuple[NDArray[Any], NDArray[Any]]:
    """Read the embedding and the output layer: one array twice if they are the same.

    As in transformers, a tied model may store either, and is untied if it stores two that differ.
    """
    names = ["model.embed_tokens.weight", "lm_head.weight"]
    if config.tied_embeddings:
        names = [name for name in names if name in tensors] or names
    tables = [tensors.read(name, config.vocab_size, config.hidden_size) for name in names]
    if len(tables) == 2 and config.tied_embeddings and np.array_equal(tables[0], tables[1]):
        tables.pop()
    return tables[0], tables[-1]


def read_model_config(folder: Path) -> ModelConfig:
    raw = text_settings(read_json(folder / "config.json"))
    return parse_model_config(
        raw, folder / "config.json", read_eos(folder, raw.get("eos_token_id"))
    )


def read_eos(folder: Path, configured: object) -> frozenset[int]:
    """Read the EOS ids from generation_config.json, or else from the model's configuration.

    Where that file is missing, or transformers made it from config.json, the tokenizer's EOS counts
    too, since only it may end a turn of a chat.
    """
    generation = folder / GENERATION
    eos = read_json(generation).get("eos_token_id") if generation.exists() else None
    eos = configured if eos is None else eos
    tokens: list[Any] = [] if eos is None else eos if isinstance(eos, list) else [eos]
    if not all(isinstance(token, int) for token in tokens):
        raise ModelError(f"{folder}: eos_token_id must hold token ids, not {eos!r}")
    return frozenset(tokens if names_stop_tokens(folder) else tokens + _tokenizer_eos(folder))


def _tokenizer_eos(folder: Path) -> list[int]:
    settings, vocabulary = (folder / name for name in TOKENIZER_FILES)
    if not (settings.exists() and vocabulary.exists()):
        return []
    eos = read_json(settings).get("eos_token")
    text = eos.get("content") if isinstance(eos, dict) else eos
    added = read_json(vocabulary).get("added_tokens", [])
    return [token["id"] for token in added if token["content"] == text]


def parse_model_config(
    raw: Mapping[str, Any], source: Path, eos: frozenset[int] = frozenset()
) -> ModelConfig:
    try:
        return _parse(raw, eos)
    except NotImplementedError as error:
        raise CpuRunnerLacks(f"{source}: {error}") from error
    except KeyError as error:
        raise ModelError(f"{source} lacks the key {error}") from error
    except (TypeError, ValueError) as error:
        raise ModelError(f"{source}: {error}") from error


def _parse(raw: Mapping[str, Any], eos: frozenset[int]) -> ModelConfig:
    family = "qwen3_5" if raw["model_type"] == "qwen3_5_text" else raw["model_type"]
    hybrid = family == "qwen3_5"
    if family not in FAMILIES:
        raise NotImplementedError(
            f"the cpu runner runs {', '.join(FAMILIES)} models, and this is {family}"
        )
    if raw.get("quantization_config"):
        raise ValueError("the weights are quantized. Use a bf16, fp16 or fp32 checkpoint.")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise NotImplementedError(f"hidden_act is {raw['hidden_act']}, and the cpu runner has silu")

    size = partial(_size, raw)
    hidden, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads = size("num_key_value_heads", heads)
    head_dim = size("head_dim", {"qwen3": 128, "qwen3_5": 256}.get(family, hidden // heads))
    if heads % kv_heads or head_dim % 2:
        raise ValueError(f"{heads} heads of size {head_dim} cannot share {kv_heads} KV heads")
    rope, max_positions = read_rope(
        raw, head_dim, size("max_position_embeddings"), partial=0.25 if hybrid else None
    )
    return ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=hidden,
        intermediate_size=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=size("num_hidden_layers"),
        windows=_windows(raw, size("num_hidden_layers")),
        delta=_delta(raw, size("num_hidden_layers")) if hybrid else None,
        qk_norm=family in ("qwen3", "qwen3_5"),
        gated_attention=hybrid,
        norm_offset=1.0 if hybrid else 0.0,
        norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        rope=rope,
        max_positions=max_positions,
        tied_embeddings=bool(raw.get("tie_word_embeddings", False)),
        eos_token_ids=eos,
    )


def _size(raw: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = raw[key] if default is None else raw.get(key) or default
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{key} must be a positive whole number, not {value!r}")
    return value


def _delta(raw: Mapping[str, Any], layers: int) -> DeltaShape | None:
    linear, full = "linear_attention", "full_attention"
    interval = _size(raw, "full_attention_interval", 4)
    kinds = raw.get("layer_types") or [
        linear if (i + 1) % interval else full for i in range(layers)
    ]
    if len(kinds) != layers or set(kinds) - {linear, full}:
        raise ValueError(f"layer_types must give {linear} or {full} for each of {layers} layers")
    if full not in kinds:
        raise ValueError(f"the engine needs a model with at least one layer of {full}")
    shape = DeltaShape(
        layers=frozenset(index for index, kind in enumerate(kinds) if kind == linear),
        key_heads=_size(raw, "linear_num_key_heads", 16),
        value_heads=_size(raw, "linear_num_value_heads", 32),
        key_dim=_size(raw, "linear_key_head_dim", 128),
        value_dim=_size(raw, "linear_value_head_dim", 128),
        taps=_size(raw, "linear_conv_kernel_dim", 4),
    )
    if shape.value_heads % shape.key_heads:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    return shape if shape.layers else None


def _windows(raw: Mapping[str, Any], layers: int) -> tuple[int | None, ...]:
    family, window = raw["model_type"], raw.get("sliding_window", 4096)
    if window is None or not (
        family == "mistral" or ("qwen" in family and raw.get("use_sliding_window"))
    ):
        return (None,) * layers
    if not isinstance(window, int) or window < 1:
        raise ValueError(f"sliding_window must be a positive whole number, not {window!r}")
    if kinds := raw.get("layer_types"):
        if len(kinds) < layers:
            raise ValueError(f"layer_types covers {len(kinds)} of {layers} layers")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds[:layers])
    first = 0 if family == "mistral" else raw.get("max_window_layers", 28)
    return tuple(window if layer >= first else None for layer in range(layers))
