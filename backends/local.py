"""The `local` backend: our engine, in a process of its own so that it never delays a timestamp."""

from collections.abc import AsyncGenerator

from backends.base import BackendInfo, Chunk, Request
from backends.child import Child


class LocalBackend(Child):
    def __init__(
        self,
        model: str,
        *,
        max_batch_size: int | None = None,
        context_length: int | None = None,
        threads: int | None = None,
        speculative_steps: int | None = None,
        draft_head: str | None = None,
        delayed_sampling: bool | None = None,
        prompt_lookup: bool | None = None,
        runner: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        quantization: str | None = None,
    ) -> None:
        """The options are those of `mtp_engine.EngineConfig`. None leaves one at its default."""
        options = {
            "max_batch_size": max_batch_size,
            "context_length": context_length,
            "threads": threads,
            "speculative_steps": speculative_steps,
            "draft_head": draft_head,
            "delayed_sampling": delayed_sampling,
            "prompt_lookup": prompt_lookup,
            "runner": runner,
            "device": device,
            "dtype": dtype,
            "quantization": quantization,
        }
        super().__init__("backends.local_process", "the engine", "lower --max-batch-size")
        self._setup = model, {name: value for name, value in options.items() if value is not None}

    async def start(self) -> BackendInfo:
        info: BackendInfo = await self.spawn(self._setup)
        return info

    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        return self.stream(request)
