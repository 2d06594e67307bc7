"""The `local` backend: our engine, in a process of its own so that it never delays a timestamp."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence

from backends.child import Child
from backends.metering import ServerSample
from loadgen_harness.backend import BackendError, BackendInfo, Chunk, Request

_SAMPLE_TIMEOUT_S = 10


class LocalBackend(Child):
    def __init__(self, model: str, **options: object) -> None:
        """Take the options of `mtp_engine.EngineConfig`. None leaves one at its default."""
        super().__init__("backends.local_process", "the engine", "lower --max-batch-size")
        self._setup = model, {name: value for name, value in options.items() if value is not None}

    async def start(self) -> BackendInfo:
        info: BackendInfo = await self.spawn(self._setup)
        return info

    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        return self.stream(request)

    async def top_logprobs(self, input_ids: Sequence[int]) -> Mapping[int, float]:
        top: Mapping[int, float] = await self.ask(list(input_ids))
        return top

    def samplers(self) -> Mapping[str, Callable[[], Awaitable[ServerSample]]]:
        return {"local": self._sample}

    async def _sample(self) -> ServerSample:
        """Read the engine's state. It answers between two steps."""
        try:
            sample: ServerSample = await asyncio.wait_for(self.ask("sample"), _SAMPLE_TIMEOUT_S)
        except TimeoutError:
            raise BackendError(
                f"a step of the engine took over {_SAMPLE_TIMEOUT_S} s. Lower --max-batch-size"
            ) from None
        return sample
