"""Find a draft head, read its configuration, and check that it was made for the model."""

import hashlib
import operator
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_engine.checkpoint import Tensors, locate, read_json
from mtp_engine.model_config import ModelConfig, Outline, parse_model_config, text_settings
from mtp_engine.types import EngineConfig, ModelError

HEAD_FORMAT = 1
PROVENANCE_KEY = "loadgen_harness"
"""Under this key of its config.json, a head that we trained records its format and its target."""
SHIPPED_HEADS = Path(__file__).parent / "shipped_heads"
_DRAFT_VOCABULARY, _LAST_TOKENS = 65_536, 512
"""A reduced vocabulary is the first ids, which BPE gave to the commonest tokens, and the last few,
among which are the special tokens."""
_QWEN_LAYER = "mtp.layers.0."
_QWEN_NAMES = {
    f"{_QWEN_LAYER}enorm.": "mtp.pre_fc_norm_embedding.",
    f"{_QWEN_LAYER}hnorm.": "mtp.pre_fc_norm_hidden.",
    f"{_QWEN_LAYER}eh_proj.": "mtp.fc.",
    f"{_QWEN_LAYER}shared_head.norm.": "mtp.norm.",
}
"""Qwen3.5's MTP layer is DeepSeek's under other names."""
_TAP_NORMS = {f"fc_norm.{i}.": f"aux_norm_{tap}." for i, tap in enumerate(("low", "mid", "high"))}
_NOT_FOR_DRAFTING = ("t2d", ".inv_freq", "verifier_norm.weight", "verifier_lm_head.weight")
"""The endings of tensors that only training needs, or that follow from config.json."""
_WITHOUT = "--speculative-steps 0 does without the head."


@dataclass(frozen=True, slots=True, kw_only=True)
class Eagle3:
    taps: tuple[int, ...]
    """The head reads the residual stream as it enters these layers of the target. With none, it
    reads the state after the final norm, and projects nothing."""
    norm_before_fc: bool
    norm_each_tap: bool
    norm_before_residual: bool
    norm_output: bool


@dataclass(frozen=True, kw_only=True)
class HeadCheckpoint:
    tensors: Tensors
    """All of the head's tensors, which may lie among the model's."""
    layer: Tensors
    """The tensors of its one decoder layer."""
    settings: Mapping[str, Any]
    """Its config.json, with the shape of the layer at the top level."""
    vocabulary: NDArray[np.int64] | None
    """The target's id for each token that the head can draft; None if it has them all."""
    is_reduced: bool = False
    """Whether we chose `vocabulary`, and the head was made for every token."""
    eagle3: Eagle3 | None
    """None for a DeepSeek-style MTP layer."""
    provenance: Mapping[str, Any] | None
    """What `train-head` recorded; None for anyone else's head."""

    @cached_property
    def config(self) -> ModelConfig:
        """Parse the layer's shape. Only a layer that the cpu runner has can be parsed."""
        return parse_model_config(self.settings, self.tensors.folder / "config.json")

    @property
    def self_trained(self) -> bool:
        return self.provenance is not None

    @property
    def tokens(self) -> int:
        """The number of tokens that it can draft."""
        return int(self.settings["vocab_size"] if self.vocabulary is None else len(self.vocabulary))

    def read_output(self, target_size: int) -> NDArray[Any] | None:
        """Read the head's output layer, or return None if it shares that of a model this wide."""
        tensors, name = self.layer, "shared_head.head.weight"
        if self.eagle3:
            tensors, name = self.tensors, "lm_head.weight"
        size = self.settings["hidden_size"]
        if name not in tensors and size == target_size:
            return None
        if self.is_reduced:
            return tensors.read(name, self.settings["vocab_size"], size)[self.vocabulary]
        return tensors.read(name, self.tokens, size)

    def require_all_read(self) -> None:
        """Refuse a loaded head that has more tensors: it would draft, but not as it was trained."""
        unused = _NOT_FOR_DRAFTING + (("fc.weight",) if self.eagle3 else ())  # if it has no taps
        if left := [name for name in self.tensors.unread() if not name.endswith(unused)]:
            raise ModelError(
                f"the head in {self.tensors.folder} has the tensor {left[0]}, which the engine "
                f"would not use, so its drafts would be wrong. Check its config.json. {_WITHOUT}"
            )


def fingerprint(config: Outline, tensors: Tensors) -> str:
    """Hash weight signs, which tell fine-tunes apart and survive a change of dtype."""
    name = f"model.layers.{config.layers - 1}.self_attn.o_proj.weight"
    if name not in tensors:
        return ""  # no head is trained for such a model
    return hashlib.sha256(np.packbits(np.signbit(tensors.read(name))).tobytes()).hexdigest()


def choose_head(
    options: EngineConfig, target: Outline, tensors: Tensors, on_cpu: bool
) -> HeadCheckpoint | None:
    """Load the head that was asked for, else the model's MTP layer, else a shipped one."""
    if options.speculative_steps == 0:
        return None
    folder = _find_head(options, target, tensors)
    head = read_head(folder, target, tensors, options.draft_layers) if folder else None
    if options.draft_layers and not (head and head.eagle3 and head.eagle3.taps):
        raise ModelError("--draft-layers is for an EAGLE-3 head that reads the model's layers")
    if options.draft_vocab_size and (head is None or head.vocabulary is not None):
        raise ModelError("--draft-vocab-size is for a draft head with no vocabulary of its own")
    if head:
        is_costly = on_cpu and head.vocabulary is None and _has_qwen_layer(head.tensors)
        size = options.draft_vocab_size or (_DRAFT_VOCABULARY if is_costly else target.vocab_size)
        return _reduced(head, size, target.vocab_size)
    if (options.speculative_steps or options.draft_tree) and not options.prompt_lookup:
        reason = next(unused_layers(options, target, tensors, None), "this model has no draft head")
        raise ModelError(
            f"{reason}. Name a head with --draft-head, make one with `loadgen-harness train-head`, "
            "or draft without one by --prompt-lookup."
        )
    return None


def unused_layers(
    options: EngineConfig, target: Outline, tensors: Tensors, head: HeadCheckpoint | None
) -> Iterator[str]:
    """Warn of a model's own MTP layers that go unused, unless the options ask for that."""
    if options.speculative_steps == 0 or options.draft_head:
        return
    used = set(head.tensors.names() if head else ())
    for name in tensors.names():
        index = re.match(r"model\.layers\.(\d+)\.", name)
        is_mtp = re.search(r"(^|\.)(mtp|nextn)", name) or (index and int(index[1]) >= target.layers)
        if is_mtp and name not in used:
            which = "a further MTP layer" if head else "an MTP layer"
            yield f"this model has {which} that the engine cannot use ({name})"
            return


def _find_head(options: EngineConfig, target: Outline, tensors: Tensors) -> Path | None:
    if options.draft_head is not None:
        return locate(options.draft_head, or_pickle=True)
    if _has_qwen_layer(tensors) or tensors.prefix_of("eh_proj.weight") is not None:
        return tensors.folder
    ours = fingerprint(target, tensors)
    for path in sorted(SHIPPED_HEADS.glob("*/config.json")):
        if read_json(path)[PROVENANCE_KEY]["target_fingerprint"] == ours:
            return path.parent
    return None


def _has_qwen_layer(tensors: Tensors) -> bool:
    return "mtp.pre_fc_norm_hidden.weight" in tensors.names()


def _reduced(head: HeadCheckpoint, size: int, tokens: int) -> HeadCheckpoint:
    if size >= tokens:
        return head
    last = min(_LAST_TOKENS, size // 8)
    return replace(head, vocabulary=np.r_[: size - last, tokens - last : tokens], is_reduced=True)


def read_head(
    folder: Path, target: Outline, target_tensors: Tensors, taps: tuple[int, ...] | None = None
) -> HeadCheckpoint:
    source = folder / "config.json"
    raw = text_settings(read_json(source))
    raw |= raw.get("transformer_layer_config") or {}  # where speculators keeps the layer's shape
    _check_fit(raw, target, target_tensors, source)
    tensors, eagle3, layers = Tensors.open(folder, or_pickle=True), None, raw["num_hidden_layers"]
    vocabulary = _read_vocabulary(tensors, target)
    if _has_qwen_layer(tensors):
        own, layer = tensors.under("mtp."), tensors.renaming(_QWEN_NAMES).under(_QWEN_LAYER)
        raw |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    elif (prefix := tensors.prefix_of("eh_proj.weight")) is not None:
        own = layer = tensors.under(prefix)
    elif (prefix := tensors.prefix_of("hidden_norm.weight")) is not None:
        if layers != 1:
            raise ModelError(f"{source}: only EAGLE-3 heads of one layer are supported")
        eagle3 = _read_eagle3(raw, target, target_tensors.folder, source, taps)
        own, layer = tensors, tensors.under(prefix)
        if "aux_norm_low.weight" in tensors:
            own, eagle3 = tensors.renaming(_TAP_NORMS), replace(eagle3, norm_each_tap=True)
    else:
        raise ModelError(
            f"{folder} is not a draft head: it has neither an MTP layer's eh_proj.weight or "
            "mtp.fc.weight, nor an EAGLE-3 head's hidden_norm.weight"
        )
    if layers not in (1, target.layers):  # 1: exported on its own
        raise _mismatch(source, f"it follows {layers} layers, and this model has {target.layers}")
    if not (eagle3 and eagle3.taps) and raw["hidden_size"] != target.hidden_size:
        raise _mismatch(source, f"it takes states of size {raw['hidden_size']} as they are")
    return HeadCheckpoint(
        tensors=own,
        layer=layer,
        settings=raw,
        vocabulary=vocabulary,
        eagle3=eagle3,
        provenance=raw.get(PROVENANCE_KEY),
    )


def _mismatch(source: Path, reason: str) -> ModelError:
    return ModelError(
        f"the head in {source.parent} was made for another model: {reason}. "
        "Use a head made for this one, or make one with `loadgen-harness train-head`."
    )


def _check_fit(raw: dict[str, Any], target: Outline, tensors: Tensors, source: Path) -> None:
    for key in ("hidden_size", "vocab_size", "num_hidden_layers"):
        if key not in raw:
            raise ModelError(f"{source} lacks the key {key!r}")
    states, tokens = raw.get("target_hidden_size") or raw["hidden_size"], raw["vocab_size"]
    if states != target.hidden_size:
        raise _mismatch(
            source, f"it reads states of size {states}, and this model's are {target.hidden_size}"
        )
    if tokens != target.vocab_size:
        raise _mismatch(source, f"it knows {tokens} tokens, and this model {target.vocab_size}")
    if ours := raw.get(PROVENANCE_KEY):
        if not isinstance(ours, dict) or ours.get("format") != HEAD_FORMAT:
            raise ModelError(f"{source} is not in head format {HEAD_FORMAT}. Upgrade the harness.")
        if ours.get("target_fingerprint") != fingerprint(target, tensors):
            raise _mismatch(
                source, f"it was trained on {ours.get('target_model')}, which has other weights"
            )


def _read_eagle3(
    raw: dict[str, Any], target: Outline, model: Path, source: Path, taps: tuple[int, ...] | None
) -> Eagle3:
    if not isinstance(nested := raw.get("eagle_config") or {}, dict):
        raise ModelError(f"{source}: eagle_config must be a JSON object")
    flags = raw | nested
    if not flags.get("use_aux_hidden_state", True):
        taps = ()
    elif taps is None:
        taps = _published_taps(raw, nested, target.layers, model, source)
    if not all(0 <= tap <= target.layers for tap in taps):
        raise _mismatch(source, f"it reads layers {list(taps)}, and this model has {target.layers}")
    return Eagle3(
        taps=tuple(sorted(taps)),
        norm_before_fc=bool(flags.get("norm_before_fc")),
        norm_each_tap=bool(flags.get("fc_norm") or flags.get("use_aux_norm")),
        norm_before_residual=bool(
            flags.get("norm_before_residual", "transformer_layer_config" in raw)
        ),
        norm_output=bool(flags.get("norm_output")),
    )


def _published_taps(
    raw: dict[str, Any], nested: dict[str, Any], layers: int, model: Path, source: Path
) -> tuple[int, ...]:
    """Read a head's layer ids, and count them by the layers that the states enter.

    Ids at the top level are counted so. Under `eagle_config`, most publishers count the layers that
    the states leave, and the exceptions can be told only by their values.
    """
    key, usual = "eagle_aux_hidden_state_layer_ids", (2, layers // 2, layers - 3)
    try:
        ids = tuple(sorted(map(operator.index, raw.get(key) or nested.get(key) or usual)))
    except TypeError:
        raise ModelError(f"{source}: {key} must be a list of layer numbers") from None
    is_like_deepseek = "kv_lora_rank" in read_json(model / "config.json")
    are_inputs = (
        raw.get(key)
        or ids == tuple(sorted(usual))
        or ids[-1] == layers  # as in NVIDIA's heads for gpt-oss; no layer has that number
        or (is_like_deepseek and ids[0] != 1)  # vLLM and SGLang agree on these
    )
    return ids if are_inputs else tuple(layer + 1 for layer in ids)


def _read_vocabulary(tensors: Tensors, target: Outline) -> NDArray[np.int64] | None:
    if "d2t" not in tensors:
        return None
    offsets = tensors.integers("d2t")
    vocabulary = offsets + np.arange(len(offsets))
    if not len(vocabulary) or vocabulary.min() < 0 or vocabulary.max() >= target.vocab_size:
        raise ModelError(f"{tensors.folder}: d2t points outside the model's vocabulary")
    return vocabulary
