"""Gated DeltaNet over each sequence's recurrent state, in place of transformers' own forward.

A token with key k, value v, decay a and step b makes the update u = b (v - a S'k), and the state S
becomes a S + k u'. The last rows of a span may be drafts, so their updates are only kept. The next
pass applies those that lie before its start, which only the device knows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from mtp_engine.torch.device import Device
from mtp_engine.torch.layout import Layout

DELTA_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")
_CHUNK = 64
"""Rows whose updates are solved for together."""
_MOST_SPANS = 32
"""Spans whose states are gathered at once."""


class _Group(NamedTuple):
    """Consecutive spans with the same number of rows."""

    rows: slice
    seq_slots: Tensor | slice
    """A slice where possible, so that the states change in place."""
    accepted: Tensor
    """By span: how many of the kept updates stand."""
    is_new: Tensor


class _Store(NamedTuple):
    """One layer's tensors, by sequence slot."""

    state: Tensor
    updates: Tensor
    """[slot, head, row, element]: the kept rows' k, u and log a, side by side."""
    inputs: Tensor
    """[slot, row, channel]: the convolution's inputs before the kept rows, then theirs."""


class RecurrentState:
    def __init__(self, model: nn.Module, device: Device) -> None:
        self._device = device
        self.layers: list[Any] = [
            module for name, module in model.named_modules() if name.endswith(".linear_attn")
        ]
        for index, layer in enumerate(self.layers):
            layer.forward = partial(self._forward, index)
        self._groups: list[_Group] = []
        self.resize(1, 0)

    def state_bytes(self, drafts: int) -> int:
        shapes = (shape for layer in self.layers for shape in _shapes(layer, drafts + 1))
        return sum(torch.Size(shape).numel() for shape in shapes) * torch.float32.itemsize

    def resize(self, seq_slots: int, drafts: int) -> None:
        self._kept = drafts + 1
        zeros = partial(self._device.zeros, seq_slots, dtype=torch.float32)
        self._stores = [
            _Store(*(zeros(*shape) for shape in _shapes(layer, self._kept)))
            for layer in self.layers
        ]
        self._applied = self._device.zeros(seq_slots, dtype=torch.int64)
        """By sequence slot: the positions that the states hold."""

    def close(self) -> None:
        self.layers, self._stores = [], []

    @contextmanager
    def serving(self, layout: Layout) -> Iterator[None]:
        self._groups = list(self._plan(layout)) if self.layers else []
        try:
            yield
        finally:
            self._groups = []

    def _plan(self, layout: Layout) -> Iterator[_Group]:
        spans, starts = layout.spans, layout.starts
        slots = [span.seq_slot for span in spans]
        seq_slots, certain = self._device.integers(
            slots, [max(span.rows - self._kept, 0) for span in spans]
        )
        accepted = (starts - self._applied[seq_slots]).clamp(0, self._kept)
        self._applied[seq_slots] = starts + certain
        for _, run in groupby(range(len(spans)), lambda i: (spans[i].rows, i // _MOST_SPANS)):
            members = list(run)
            part = slice(members[0], members[-1] + 1)
            own = slots[part]
            in_order = own == list(range(own[0], own[-1] + 1))
            yield _Group(
                slice(layout.first_rows[part.start], layout.first_rows[part.stop]),
                slice(own[0], own[-1] + 1) if in_order else seq_slots[part],
                accepted[part],
                starts[part] == 0,
            )

    def _forward(self, index: int, hidden_states: Tensor, **_: Any) -> Tensor:
        layer, store, x = self.layers[index], self._stores[index], hidden_states[0]
        inputs = layer.in_proj_qkv(x).float()
        time = softplus(layer.in_proj_a(x).float() + layer.dt_bias)
        by_row = inputs, -layer.A_log.float().exp() * time, layer.in_proj_b(x).float().sigmoid()
        parts = []
        for group in self._groups:
            shape = len(group.accepted), -1
            own, decay, step = (torch.unflatten(each[group.rows], 0, shape) for each in by_row)
            parts.append(self._mix(layer, store, group, own, decay.mT, step.mT).flatten(0, 1))
        gates = layer.in_proj_z(x).view(-1, layer.head_v_dim)
        mixed = layer.norm(torch.cat(parts).view(gates.shape).to(x.dtype), gates)
        result: Tensor = layer.out_proj(mixed.view(1, len(x), -1))
        return result

    def _mix(
        self, layer: Any, store: _Store, group: _Group, inputs: Tensor, decay: Tensor, step: Tensor
    ) -> Tensor:
        """Return [span, row, head, element]. The log decays and steps are [span, head, row]."""
        rows, slots = inputs.shape[1], group.seq_slots
        certain = max(rows - self._kept, 0)
        q, k, v = _heads(layer, _convolve(layer, store.inputs, group, inputs, certain))
        is_new = group.is_new.view(-1, 1, 1, 1)
        stands = torch.arange(self._kept, device=q.device)[:, None] < group.accepted.view_as(is_new)
        state = store.state[slots].masked_fill_(is_new, 0)
        updates = store.updates[slots].masked_fill(~stands | is_new, 0)
        outputs = []
        for first, end in pairwise([*range(0, certain, _CHUNK), certain, rows]):
            _apply(state, updates)
            output, updates = _solve(state, *(t[:, :, first:end] for t in (q, k, v, decay, step)))
            outputs.append(output)
        if not isinstance(slots, slice):
            store.state[slots] = state
        store.updates[slots, :, : rows - certain] = updates
        return torch.cat(outputs, 2).transpose(1, 2)


def _shapes(layer: Any, kept: int) -> list[tuple[int, ...]]:
    """Return the shapes in a `_Store` for one sequence."""
    heads, key, value = layer.num_v_heads, layer.head_k_dim, layer.head_v_dim
    inputs = layer.conv_kernel_size - 1 + kept, layer.conv_dim
    return [(heads, key, value), (heads, kept, key + value + 1), inputs]


def _convolve(layer: Any, stored: Tensor, group: _Group, inputs: Tensor, certain: int) -> Tensor:
    taps, rows = layer.conv1d.weight[:, 0].float(), inputs.shape[1]
    places = group.accepted[:, None] + torch.arange(taps.shape[1] - 1, device=inputs.device)
    earlier = stored[group.seq_slots].gather(1, places[..., None].expand(-1, -1, len(taps)))
    window = torch.cat([earlier.masked_fill(group.is_new.view(-1, 1, 1), 0), inputs], 1)
    stored[group.seq_slots, : window.shape[1] - certain] = window[:, certain:]
    total = window[:, :rows] * taps[:, 0]
    for tap in range(1, taps.shape[1]):
        total.addcmul_(window[:, tap : tap + rows], taps[:, tap])
    return silu(total)


def _heads(layer: Any, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split into queries, keys and values, each [span, value head, row, element]."""
    both, v = convolved.tensor_split([2 * layer.key_dim], -1)
    both = torch.unflatten(both, -1, (-1, layer.head_k_dim)).transpose(1, 2)
    both = both * torch.rsqrt(both.square().sum(-1, keepdim=True) + 1e-6)
    q, k = both.repeat_interleave(layer.num_v_heads // layer.num_k_heads, 1).chunk(2, 1)
    v = torch.unflatten(v, -1, (-1, layer.head_v_dim)).transpose(1, 2)
    return q * layer.head_k_dim**-0.5, k, v


def _apply(state: Tensor, updates: Tensor) -> None:
    """Add rows of updates to the state, each faded by the decays of the rows after it."""
    k, u, decay = updates.split_with_sizes([*state.shape[2:], 1], -1)
    so_far = decay.cumsum(2)
    total = so_far[:, :, -1:]
    faded = (k * (total - so_far).exp()).mT
    state.mul_(total.exp()).flatten(0, 1).baddbmm_(faded.flatten(0, 1), u.flatten(0, 1))


def _solve(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, step: Tensor
) -> tuple[Tensor, Tensor]:
    """Return some rows' outputs and updates, without changing the state that precedes them.

    Each u depends linearly on the earlier ones, which makes a triangular system.
    """
    so_far, step = decay.cumsum(-1)[..., None], step[..., None]
    fading = (so_far - so_far.mT).tril().exp().tril()
    both = torch.cat([q, k], 2)
    q_state, k_state = (each * so_far.exp() for each in (both @ state).chunk(2, 2))
    q_keys, k_keys = (each * fading for each in (both @ k.mT).chunk(2, 2))
    u = torch.linalg.solve_triangular(
        step * k_keys, step * (v - k_state), upper=False, unitriangular=True
    )
    return q_state + q_keys @ u, torch.cat([k, u, decay[..., None]], -1)
