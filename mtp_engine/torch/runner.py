"""The target model in torch: transformers' own modules, on all of a step's rows at once."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mtp_engine.runner import MOST_RESIDENT_BYTES, Capacity, ForwardOutput, PassCosts
from mtp_engine.torch.architecture import decoder_layers
from mtp_engine.torch.attention import PagedCache
from mtp_engine.torch.delta import RecurrentState
from mtp_engine.torch.device import Device
from mtp_engine.torch.head import TorchHead
from mtp_engine.torch.layout import Layout, TorchSpan


class TorchRunner:
    capacity: Capacity

    def __init__(
        self, model: Any, head: TorchHead | None, taps: Sequence[int], device: Device
    ) -> None:
        self.device, self._model = device, model.to(device.name)
        self.head = head.to(device.name) if head else None
        self.costs: PassCosts | None = None
        self.cheap_rows = 4 if device.name == "cpu" else 256
        self._cache, self._taps = PagedCache(device), taps
        self._caches = [self._cache, head.cache] if head else [self._cache]
        self.recurrent = RecurrentState(self._model, device)
        seen: dict[int | None, Tensor] = {}
        self._seen = seen
        """The state that entered each tapped layer, and under None the final one."""

        def note(key: int | None, module: Any, inputs: Any, output: Any = None) -> None:
            states = inputs if output is None else output
            seen[key] = (states if isinstance(states, Tensor) else states[0])[0]

        model.get_decoder().register_forward_hook(partial(note, None))
        for tap in set(taps):
            if tap:
                decoder_layers(model)[tap - 1].register_forward_hook(partial(note, tap))
            else:
                decoder_layers(model)[0].register_forward_pre_hook(partial(note, tap))

    def forward(self, layout: Layout, tokens: Tensor, outputs: Tensor) -> ForwardOutput[Tensor]:
        """Run a forward pass. `outputs` are the rows that need logits."""
        with self._cache.serving(layout), self.recurrent.serving(layout):
            logits = self._model(
                input_ids=tokens[None],
                position_ids=layout.positions[None],
                logits_to_keep=outputs,
                use_cache=False,
            ).logits[0]
        hidden, taps = self._seen[None], [self._seen[tap] for tap in self._taps]
        return ForwardOutput(logits, hidden, torch.cat(taps, -1) if taps else hidden)

    @torch.inference_mode()
    def probe(self, layers: int) -> int:
        """Run a few tokens, which shows whether the model can run. Return the bytes of a page."""
        start, tokens = self.device.integers([0], [0, 1, 2])
        layout = Layout(self.device, [TorchSpan(rows=3, pages=[0], end=3)], start)
        features = self.forward(layout, tokens, start).features
        if self._cache.calls + len(self.recurrent.layers) < layers:
            raise NotImplementedError(f"only {self._cache.calls} of its {layers} layers attend")
        if self.head:
            self.head.logits(self.head(layout, tokens, self.head.project(features)))
        return sum(cache.page_bytes for cache in self._caches)

    @torch.inference_mode()
    def allocate(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.recurrent.resize(capacity.seq_slots, capacity.drafts)
        for cache in self._caches:
            cache.resize(capacity.pages)

    @torch.inference_mode()
    def make_resident(self, pages: int) -> None:
        page_bytes = sum(cache.page_bytes for cache in self._caches)
        for cache in self._caches:
            cache.make_resident(min(pages, MOST_RESIDENT_BYTES // page_bytes))

    def close(self) -> None:
        """Give the memory back now, since the next engine sizes its cache by what is free."""
        self._model = self.head = None
        self._seen.clear()
        self.recurrent.close()
        for cache in self._caches:
            cache.resize(0)
