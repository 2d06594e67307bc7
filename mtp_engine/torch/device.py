"""The device, and all copies between it and the host."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mtp_engine import host

Arrays = dict[str, NDArray[Any]]
_STEP_BYTES = 2 << 30
"""Sorting 256 rows of 150,000 logits, to sample from them, takes about this much."""


def best_device() -> str:
    return next((name for name in ("cuda", "mps") if _is_available(name)), "cpu")


def _is_available(name: str) -> bool:
    return bool(torch.get_device_module(name).is_available())


def open_device(name: str) -> "Device":
    if not _is_available(name):
        raise ValueError(
            f"torch {torch.__version__} finds no {name} device. "
            "Install a build of torch that supports it, or use --device cpu."
        )
    try:
        torch.ones(1, device=name).tolist()
    except RuntimeError as error:  # a GPU that is full or busy, or too old for this torch
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ValueError(
            f"torch {torch.__version__} cannot use the {name} device ({reason}). "
            "Free it, install a build of torch that supports it, or use --device cpu."
        ) from error
    if name == "cuda":  # cuDNN builds a plan for each new shape, and most steps have one
        torch.backends.cuda.enable_cudnn_sdp(False)
    return Device(name)


class Device:
    def __init__(self, name: str) -> None:
        self.name = name
        self.widest_float = torch.float32 if name == "mps" else torch.float64

    def has_bfloat16(self) -> bool:
        """Tell whether the hardware computes in bfloat16. Older GPUs emulate it, or fail."""
        if self.name == "cuda":
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
        return self.name == "mps" and bool(torch.backends.mps.is_macos_or_newer(14, 0))

    def default_dtype(self, stored: str) -> str:
        """Choose a checkpoint's own dtype on a GPU that has it. float16 could overflow instead."""
        if stored == "bfloat16":
            return stored if self.has_bfloat16() else "float32"
        return stored if stored == "float16" and self.name != "cpu" else "float32"

    def free_memory(self) -> int:
        if self.name == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info()[0]
        if self.name == "mps":
            allowed = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
            return min(allowed, host.free_memory())
        return host.free_memory()

    def cache_share(self, spare: int) -> float:
        """Return the KV cache's share of `spare` bytes. A step's tensors must fit in the rest."""
        if self.name != "cuda":
            return 0.5
        return min(max(1 - _STEP_BYTES / max(spare, 1), 0.5), 0.8)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Allocate zeros. On the CPU they take memory only where they are written."""
        if self.name == "cpu":
            return torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype)
        return torch.zeros(shape, dtype=dtype, device=self.name)

    def integers(self, *lists: ArrayLike) -> tuple[Tensor, ...]:
        """Upload several lists in one copy."""
        arrays = [np.asarray(each, np.int64).ravel() for each in lists]
        joined = self._upload(torch.from_numpy(np.concatenate(arrays)))
        return joined.split_with_sizes([len(array) for array in arrays])

    def floats(self, values: ArrayLike) -> Tensor:
        return self._upload(torch.from_numpy(np.asarray(values, np.float64)).to(self.widest_float))

    def _upload(self, tensor: Tensor) -> Tensor:
        if self.name == "cuda":  # any other copy would wait for all queued work
            return tensor.pin_memory().to(self.name, non_blocking=True)
        return tensor.to(self.name)

    def download(self, tensors: Mapping[str, Tensor]) -> Callable[[], Arrays]:
        """Queue the copies. The function that is returned waits for them, and for no later work."""
        queued = self.name == "cuda"
        copies = {name: tensor.to("cpu", non_blocking=queued) for name, tensor in tensors.items()}
        copied = torch.get_device_module("cuda" if queued else "cpu").Event()
        copied.record()

        def read() -> Arrays:
            copied.synchronize()
            return {name: copy.numpy() for name, copy in copies.items()}

        return read
