"""Set up the torch runner."""

from pathlib import Path

import torch

from mtp_engine.checkpoint import Tensors, read_json
from mtp_engine.heads import HeadCheckpoint
from mtp_engine.model_config import Outline
from mtp_engine.runner import Capacity, Traits
from mtp_engine.torch import architecture
from mtp_engine.torch.device import best_device, open_device
from mtp_engine.torch.head import TorchHead, load_head
from mtp_engine.torch.layout import PAGE_SIZE
from mtp_engine.torch.runner import TorchRunner
from mtp_engine.torch.worker import DeviceWorker, within_memory
from mtp_engine.types import EngineConfig, ModelError


class TorchLoader:
    def __init__(self, folder: Path, options: EngineConfig, threads: int) -> None:
        torch.set_num_threads(threads)
        self._device = open_device(options.device or best_device())
        on_cpu = self._device.name == "cpu"
        with architecture.as_model_error(folder):
            self._config = architecture.parse_config(read_json(folder / "config.json"), folder)
            stored = str(self._config.dtype).removeprefix("torch.")
            dtype = options.dtype or self._device.default_dtype(stored)
            self._dtype = getattr(torch, dtype)
            skeleton = architecture.skeleton(self._config, self._dtype)
        self.weight_bytes = architecture.weight_bytes(skeleton)
        self.free_memory = self._device.free_memory()
        self.traits = Traits(
            runner="torch",
            device=self._device.name,
            gpu=torch.cuda.get_device_name() if self._device.name == "cuda" else None,
            dtype=dtype,
            page_size=PAGE_SIZE,
            prefill_chunk=512 if on_cpu else 2048,
            delayed_sampling=not on_cpu,
            cache_share=self._device.cache_share(self.free_memory - self.weight_bytes),
        )

    def outline(self, folder: Path) -> Outline:
        with architecture.as_model_error(folder):
            return architecture.outline(self._config, folder)

    def load(self, tensors: Tensors, head: HeadCheckpoint | None) -> int:
        tensors.require_plain_floats()
        with within_memory(), architecture.as_model_error(tensors.folder):
            model = architecture.load_model(tensors.folder, self._config, self._dtype)
            drafter = self._load_head(head, model) if head else None
            if drafter:
                self.weight_bytes = architecture.weight_bytes(torch.nn.ModuleList([model, drafter]))
            taps = head.eagle3.taps if head and head.eagle3 else ()
            self._runner = TorchRunner(model, drafter, taps, self._device)
            return self._runner.probe(self._config.get_text_config().num_hidden_layers)

    def _load_head(self, head: HeadCheckpoint, model: torch.nn.Module) -> TorchHead:
        try:
            with architecture.as_model_error(head.tensors.folder, remedy=""):
                loaded = load_head(head, model, self._device)
        except ModelError as error:
            reason = str(error).rstrip(". ")
            raise ModelError(f"{reason}. --speculative-steps 0 does without the head.") from error
        head.require_all_read()
        return loaded

    def state_bytes(self, drafts: int) -> int:
        return self._runner.recurrent.state_bytes(drafts)

    def start(self, capacity: Capacity, config: EngineConfig) -> tuple[TorchRunner, DeviceWorker]:
        look_up = bool(config.prompt_lookup)
        with within_memory():
            self._runner.allocate(capacity)
            return self._runner, DeviceWorker(self._runner, capacity.seq_slots, look_up)
