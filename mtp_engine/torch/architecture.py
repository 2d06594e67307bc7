"""Build a model with transformers, and check that it can use a paged KV cache."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from logging import CRITICAL
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from mtp_engine.model_config import RECIPES, Outline, read_eos, text_settings
from mtp_engine.torch.attention import PAGED, keep_latents
from mtp_engine.torch.delta import DELTA_FAMILIES
from mtp_engine.types import ModelError

_LAYER_KINDS = {"full_attention", "sliding_attention"}
_KNOWN_TO_DIFFER = ("dory", "moshi")
"""Tiny random models of these pass every other check here, and yet disagree with transformers."""


@contextmanager
def as_model_error(source: Path, remedy: str = RECIPES) -> Iterator[None]:
    """Silence transformers, and turn whatever it raises into a `ModelError`."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(CRITICAL)
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    except (ModelError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model's own code can fail in any way
        reason = " ".join(str(error).split())[:300].rstrip(".")
        if not isinstance(error, NotImplementedError):
            reason = f"{type(error).__name__}: {reason}"
        raise ModelError(f"the torch runner cannot run {source}: {reason}. {remedy}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]


def parse_config(raw: Mapping[str, Any], folder: Path | None = None) -> Any:
    """Parse a config. Given the folder, transformers reads it, and fixes some checkpoints."""
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise NotImplementedError(
            f"transformers {transformers.__version__} does not know the model_type {family}, "
            "and a checkpoint's own code is never run"
        )
    if family in _KNOWN_TO_DIFFER:
        raise NotImplementedError(f"{family} gives other logits over a paged cache")
    if folder:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    else:
        config = transformers.CONFIG_MAPPING[family].from_dict(dict(raw))
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise NotImplementedError(f"{family} is not a decoder-only language model")
    kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    text = config.get_text_config()
    others = set(getattr(text, "layer_types", None) or ()) - _LAYER_KINDS
    is_hybrid = text.model_type in DELTA_FAMILIES and "full_attention" in text.layer_types
    if is_hybrid:
        text.tie_word_embeddings = bool(text_settings(raw).get("tie_word_embeddings"))
        config, others = text, others - {"linear_attention"}
    if others:
        raise NotImplementedError(f"{family} has layers of {min(others)}, which cannot be paged")
    if not (is_hybrid or kind.is_backend_compatible()):
        raise NotImplementedError(f"{family} does not use transformers' pluggable attention")
    if not {"position_ids", "logits_to_keep"} <= set(inspect.signature(kind.forward).parameters):
        raise NotImplementedError(f"{family} cannot be told each token's position")
    return config


def skeleton(config: Any, dtype: torch.dtype) -> Any:
    """Build the model on the meta device, which allocates no memory."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config, dtype=dtype, attn_implementation=PAGED, trust_remote_code=False
        )


def weight_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def outline(config: Any, folder: Path) -> Outline:
    text = config.get_text_config()
    positions = text.max_position_embeddings
    rope = getattr(text, "rope_parameters", None) or {}
    trained = rope.get("original_max_position_embeddings") or positions
    if rope.get("rope_type") == "yarn":
        positions = max(positions, int(trained * (rope.get("factor") or 1)))
    elif rope.get("rope_type") == "longrope":  # beyond, one long request would change all others
        positions = trained
    return Outline(
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        layers=text.num_hidden_layers,
        max_positions=positions,
        eos_token_ids=read_eos(folder, getattr(text, "eos_token_id", None)),
    )


def load_model(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        attn_implementation=PAGED,
        trust_remote_code=False,
        use_safetensors=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    model, report = loaded
    if missing := report["missing_keys"]:
        raise ModelError(f"{folder} lacks the tensor {min(missing)}")
    if mismatched := report["mismatched_keys"]:
        name, stored, needed = min(mismatched)
        raise ModelError(
            f"{folder}: {name} has shape {list(stored)}, but config.json needs {list(needed)}"
        )
    model.get_decoder().warn_if_padding_and_no_attention_mask = lambda *_: None  # it reads tokens
    return for_inference(model)


def for_inference(model: nn.Module) -> Any:
    keep_latents(model)
    for module in model.modules():
        # It would read the positions, though it changes nothing within the trained length.
        if getattr(module, "rope_type", None) == "dynamic":
            module.rope_type = "default"  # type: ignore[assignment]
    return model.eval().requires_grad_(False)


def decoder_layers(model: Any) -> nn.ModuleList:
    lists = (each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList))
    return next(lists)
