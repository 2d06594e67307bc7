"""Attention over the paged cache, which transformers' layers call in place of their own."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from mtp_engine.torch.device import Device
from mtp_engine.torch.layout import PAGE_SIZE, SHORT_ROWS, AttentionBatch, Layout

PAGED = "mtp_engine"
"""The name under which transformers knows it."""
_MOST_SCORES = 1 << 22
"""The most attention scores computed at once for each head."""
_LATENT_FAMILIES = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite")


class PagedCache:
    """A store for each K or V tensor of a pass, created during the first pass."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._stores: list[Tensor] = []
        self._written = 0
        self.calls = 0
        """The number of attention calls in the last pass."""

    @property
    def page_bytes(self) -> int:
        return sum(store[0].nbytes for store in self._stores)

    def resize(self, pages: int) -> None:
        self._stores = [self._store(pages, store[0]) for store in self._stores]

    def make_resident(self, pages: int) -> None:
        for store in self._stores:
            store[: pages + 1].zero_()

    def _store(self, pages: int, rows: Tensor) -> Tensor:
        return self._device.zeros(pages + 1, PAGE_SIZE, *rows.shape[1:], dtype=rows.dtype)

    @contextmanager
    def serving(self, layout: Layout) -> Iterator[None]:
        self._written = self.calls = 0
        token = _pass.set((self, layout))
        try:
            yield
        finally:
            _pass.reset(token)

    def write(self, rows: Tensor, slots: Tensor) -> Tensor:
        """Put [row, head, element] in the pass's next store, and return that."""
        if self._written == len(self._stores):
            self._stores.append(self._store(1, rows))
        store = self._stores[self._written]
        self._written += 1
        store.flatten(0, 1).index_copy_(0, slots, rows)
        return store


_pass: ContextVar[tuple[PagedCache, Layout]] = ContextVar("pass")


def keep_latents(model: nn.Module) -> None:
    """Have DeepSeek's attention hand over one latent for each token, not every head's K and V."""
    for module in model.modules():
        layer: Any = module
        if hasattr(layer, "expand_kv") and layer.config.model_type in _LATENT_FAMILIES:
            layer.expand_kv = lambda latent, rotary: (torch.cat([latent, rotary], -1), None)


class _Rules(NamedTuple):
    """How a layer scores its keys."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None


def _paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Attend. Q, K and V are [1, head, row, element]; the result [1, row, head, element]."""
    cache, layout = _pass.get()
    _check_plain(module, query, key, layout, {"mask": attention_mask} | extras)
    cache.calls += 1
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = extras["sliding_window"] if "sliding_window" in extras else _window(module)
    query = query[0]
    if value is None:
        # The expansion is linear, so its two halves can go to the query and to the result.
        halves = module.kv_b_proj.weight.unflatten(0, (len(query), -1))
        to_keys, to_values = halves.tensor_split([module.qk_nope_head_dim], 1)
        plain, rotary = query.tensor_split([module.qk_nope_head_dim], -1)
        query = torch.cat([plain @ to_keys, rotary], -1)
    handed = [key] if value is None else [key, value]
    stores = [cache.write(each[0].transpose(0, 1), layout.slots) for each in handed]
    rules = _Rules(scale, window, softcap, s_aux)
    result = torch.cat(
        [part for batch in layout.batches for part in _attend(batch, query, stores, rules)]
    )
    if value is None:
        result = (result[..., : to_values.shape[2]].transpose(0, 1) @ to_values.mT).transpose(0, 1)
    return result[None].contiguous(), None


def _attend(
    batch: AttentionBatch, query: Tensor, stores: list[Tensor], rules: _Rules
) -> Iterator[Tensor]:
    """Yield the batch's results as [row, head, element], some rows at a time."""
    scale, window, softcap, sinks = rules
    gathered = [
        store.index_select(0, batch.pages).view(batch.spans, -1, *store.shape[2:])
        for store in stores
    ]
    keys, values = gathered[0].transpose(1, 2), gathered[-1].transpose(1, 2)
    queries = torch.unflatten(query[:, batch.rows], 1, (batch.spans, -1)).transpose(0, 1)
    queries = torch.unflatten(queries, 1, (keys.shape[1], -1))
    mask = batch.mask(window, query.dtype)
    step = max(_MOST_SCORES // keys.shape[2], SHORT_ROWS)
    for first in range(0, queries.shape[3], step):
        part, part_mask = (each[..., first : first + step, :] for each in (queries, mask))
        if softcap is None and sinks is None:
            mixed = _fused(part, keys, values, part_mask, scale)
        else:
            mixed = _unfused(part * scale, keys, values, part_mask, softcap, sinks)
        yield mixed.permute(0, 3, 1, 2, 4).reshape(-1, len(query), mixed.shape[-1])


def _fused(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Run SDPA on [span, KV head, query head, row, element] queries, without copying keys."""
    _, _, group, rows, _ = queries.shape
    if rows > SHORT_ROWS:  # a lone span, with a mask too large to repeat
        keys, values = (each[0, :, None].expand(-1, group, -1, -1) for each in (keys, values))
        return scaled_dot_product_attention(queries[0], keys, values, mask, scale=scale)[None]
    mask = mask.repeat(1, 1, group, 1) if rows > 1 else mask
    mixed = scaled_dot_product_attention(queries.flatten(2, 3), keys, values, mask, scale=scale)
    return torch.unflatten(mixed, 2, (group, rows))


def _unfused(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attend with what torch's kernels lack: Gemma's cap on scores, and gpt-oss's sinks."""
    shape = queries.shape[2:4]
    scores = torch.unflatten(queries.flatten(2, 3) @ keys.mT, 2, shape).float()
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + mask[:, :, None]
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.float().view(-1, shape[0], 1, 1))
    weights = (scores - total).exp().to(values.dtype)
    return torch.unflatten(weights.flatten(2, 3) @ values, 2, shape)


def _window(module: Any) -> int | None:
    """Find the sliding window of a layer that leaves it to the mask."""
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[module.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


def _check_plain(
    module: Any, query: Tensor, key: Tensor, layout: Layout, extras: dict[str, Any]
) -> None:
    for name, extra in extras.items():
        if isinstance(extra, Tensor) and name not in ("cache_position", "position_ids"):
            raise NotImplementedError(f"its attention needs a {name} of its own")
    if not getattr(module, "is_causal", True) or extras.get("is_causal") is False:
        raise NotImplementedError("its attention is not causal")
    if len(query) != 1 or not query.shape[2] == key.shape[2] == len(layout.slots):
        raise NotImplementedError("its attention does not have one key for each token")


AttentionInterface.register(PAGED, _paged_attention)
