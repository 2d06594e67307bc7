"""Keep a backend running from one sweep of an experiment to the next, while its flags allow."""

from contextlib import AsyncExitStack
from dataclasses import dataclass, field, fields
from pathlib import Path

from harness.config.backend import BackendMaker
from harness.config.bench import BenchPlan
from harness.config.plan import RunPlan
from harness.execution.launch import LaunchedServer, launch
from harness.execution.session import Session, open_session
from loadgen_harness.folder import SERVER_LOG
from loadgen_harness.spec import BackendSpec, EngineSpec


def restart_keys(bench: BenchPlan) -> tuple[str, str]:
    """Describe the server and the session. Each restarts when its description changes."""
    return _server_key(bench.run), _session_key(bench)


def _server_key(plan: RunPlan) -> str:
    return repr((plan.spec.launch, plan.serving.urls) if plan.spec.launch else None)


def _session_key(bench: BenchPlan) -> str:
    """Describe all that a started backend, its tokenizer and the sending hosts depend on."""
    plan, spec = bench.run, bench.run.spec
    flags = [getattr(spec, each.name) for each in (*fields(BackendSpec), *fields(EngineSpec))]
    flags += bench.spec.ray_address, bench.spec.hosts
    template = None if plan.serving.backend == "local" else spec.chat_template_kwargs
    return repr((flags, plan.serving, plan.model, spec.tokenizer, plan.prefix_cache, template))


@dataclass(slots=True)
class RunningBackend:
    """Keeps one backend running, and a launched server even while the client's flags change."""

    make: BackendMaker
    folder: Path
    _server: tuple[str, LaunchedServer] | None = None
    _session: tuple[str, Session] | None = None
    _server_stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    _session_stack: AsyncExitStack = field(default_factory=AsyncExitStack)

    async def session_for(self, bench: BenchPlan) -> Session:
        plan = bench.run
        if self._session and self._session[0] == _session_key(bench):
            return self._session[1]
        await self.close(keep_server=bool(self._server and self._server[0] == _server_key(plan)))
        if plan.spec.launch and not self._server:
            starting = launch(plan.spec.launch, plan.serving.urls, self.folder / SERVER_LOG)
            self._server = _server_key(plan), await self._server_stack.enter_async_context(starting)
        server = self._server[1] if self._server else None
        opening = open_session(plan, self.make(plan), self.folder, server)
        self._session = _session_key(bench), await self._session_stack.enter_async_context(opening)
        return self._session[1]

    async def close(self, *, keep_server: bool = False) -> None:
        try:
            self._session = None
            await self._session_stack.aclose()
        finally:
            if not keep_server:
                self._server = None
                await self._server_stack.aclose()
