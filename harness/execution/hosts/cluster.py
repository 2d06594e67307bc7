"""Start a worker on each host, and keep them for all the runs of a session."""

import asyncio
import os
import pickle
import time
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

from backends import BackendError
from backends.child import Child
from harness.config.backend import is_plug_in
from harness.config.bench import BenchPlan
from harness.execution.hosts.messages import HostSetup
from harness.execution.session import Session
from harness.load.traffic import SampleTraffic, Traffic
from harness.results.system import describe_system, is_this_machine
from harness.tasks import cancel_all
from loadgen_harness.console import counted, say, warn
from loadgen_harness.secrets import protected

T = TypeVar("T")

_JOIN_S = 150.0
_ANSWER_S = 120.0
_PINGS = 8
_SHAPE_REQUESTS = ("loadgen-harness", "numpy", "tokenizers", "transformers")
"""The packages of which another version may make other requests from the same seed."""


class Cluster:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.names: list[str] = []
        self.traffic: Traffic | None = None
        self._relay = Child("harness.execution.hosts.relay", "Ray's driver", "use a larger host")
        self.lifetime = asyncio.create_task(self._close_when_cancelled())
        """Cancelling it ends the workers, as the end of the event loop does."""

    async def _close_when_cancelled(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await self._relay.close()

    async def start(self, plan: BenchPlan) -> None:
        spec, serving = plan.spec, plan.run.serving
        try:
            joining = self._relay.spawn((spec.ray_address, spec.hosts))
            self.names = await asyncio.wait_for(joining, _JOIN_S)
        except TimeoutError:
            raise BackendError(
                f"the Ray cluster at {spec.ray_address} did not answer in {_JOIN_S:g} s. "
                "Check --ray-address, and `ray status`"
            ) from None
        say(f"Sending from {counted(len(self.names), 'host')}: {', '.join(self.names)}")
        has_others = len({name.partition("/")[0] for name in self.names}) > 1
        if has_others and any(map(is_this_machine, serving.urls)):
            warn("--url is a loopback address, so each host will send to itself")
        key, ours = os.environ.get("OPENAI_API_KEY", ""), package_versions()
        greetings = (
            self.call(host, "greet", protected(), key, is_plug_in(serving.backend))
            for host in range(len(self.names))
        )
        for name, theirs in zip(self.names, await all_or_none(greetings), strict=True):
            for package in (each for each in ours if theirs.get(each) != ours[each]):
                raise BackendError(
                    f"host {name} has {package} {theirs.get(package)}, and this one has "
                    f"{ours[package]}. Install the same version on every node"
                )

    async def load(self, plan: BenchPlan, traffic: Traffic) -> None:
        """Have each host connect to the server, and make this traffic."""
        is_of_a_file = isinstance(traffic, SampleTraffic) and plan.run.data.source.file
        setup = HostSetup(
            plan=plan,
            info=self.session.info,
            tokenizer=self.session.tokenizer,
            traffic=traffic if is_of_a_file else None,
        )
        message = pickle.dumps(("load", (setup,)))
        await all_or_none(self._send(host, message, None) for host in range(len(self.names)))
        self.traffic = traffic

    async def measure_clock(self, host: int) -> tuple[float, float]:
        """Return the most by which the estimate is wrong, and how far the host's clock is ahead."""
        estimates = []
        for _ in range(_PINGS):
            asked = time.monotonic()
            theirs = await self.call(host, "clock")
            half_trip_s = (time.monotonic() - asked) / 2
            estimates.append((half_trip_s, theirs - asked - half_trip_s))
        return min(estimates)

    async def call(
        self, host: int, method: str, *args: object, timeout_s: float | None = _ANSWER_S
    ) -> Any:
        """Call a method of the host's `HostWorker`. A `BackendError` names the host."""
        return await self._send(host, pickle.dumps((method, args)), timeout_s)

    async def _send(self, host: int, message: bytes, timeout_s: float | None) -> Any:
        name = self.names[host]
        try:
            async with asyncio.timeout(timeout_s):
                answer = pickle.loads(await self._relay.ask((host, message)))
        except TimeoutError:
            raise BackendError(f"host {name} did not answer for {timeout_s:g} s") from None
        if isinstance(answer, BackendError):
            raise BackendError(f"on host {name}: {answer}")
        return answer


_current: Cluster | None = None


async def connect(session: Session, plan: BenchPlan, traffic: Traffic) -> Cluster:
    """Return the session's hosts, ready to send this traffic. An earlier session's are ended."""
    global _current
    if _current is None or _current.session is not session:
        if _current and not _current.lifetime.done():
            await cancel_all(_current.lifetime)
        _current = Cluster(session)
        await _current.start(plan)
    if _current.traffic is not traffic:
        await _current.load(plan, traffic)
    return _current


def package_versions() -> dict[str, str | None]:
    packages: Any = describe_system()["packages"]
    return {name: packages[name] for name in _SHAPE_REQUESTS}


async def all_or_none(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Await the calls together. The first error cancels the others."""
    tasks = list(map(asyncio.ensure_future, calls))
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(*tasks)
