"""The process that is Ray's driver: it places an actor on each host, and relays a `Child`'s calls.

It is not the harness's own process, since Ray stores its driver's command line, which may hold
keys, and ends that process if the head node dies. When it exits, Ray ends its actors.
"""

import asyncio
import logging
import os
import socket
import sys
from contextlib import suppress
from typing import Any

from loadgen_harness import processes as wire
from loadgen_harness.backend import BackendError
from loadgen_harness.console import counted

_CONNECT_S = 10
_PLACEMENT_S = 60


class _Actor:
    """Ray sends this class by value, so a host without the harness fails with an ImportError."""

    worker: Any = None

    async def call(self, message: bytes) -> bytes:
        from harness.execution.hosts.worker import HostWorker

        self.worker = self.worker or HostWorker()
        return bytes(await self.worker.answer(message))


def _join(address: str) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Otherwise Ray finds this host's address by a socket to a public DNS server. A driver needs
    # none, since it takes the address of its node.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.chdir("/")  # Ray puts the driver's folder on each worker's import path.
    try:
        import ray
    except ImportError:
        raise BackendError("--ray-address needs Ray: pip install 'loadgen-harness[ray]'") from None
    try:
        if address != "auto":  # Ray itself retries a closed port for minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise BackendError(
            f"cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. "
            "Check --ray-address, and run this on one of the cluster's nodes"
        ) from None


def _place(count: int | None) -> list[tuple[str, Any]]:
    """Start an actor on each of `count` nodes, and return it with the node's name."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    nodes = {
        node["NodeID"]: node["NodeManagerHostname"]
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU", 0) >= 1
    }
    count = count or len(nodes) or 1
    if count > len(nodes):
        raise BackendError(
            f"this needs {counted(count, 'host')}, and the Ray cluster has "
            f"{counted(len(nodes), 'node')} with a CPU. Add nodes, or lower --hosts"
        )
    group = ray.util.placement_group([{"CPU": 1}] * count, strategy="STRICT_SPREAD")
    if not ray.wait([group.ready()], timeout=_PLACEMENT_S)[0]:
        raise BackendError(
            f"Ray found no {counted(count, 'node')} with a free CPU in {_PLACEMENT_S} s. "
            "End the cluster's other jobs, or lower --hosts"
        )
    placed, actors = ray.util.placement_group_table(group)["bundles_to_node_id"], []
    for index, node_id in sorted(placed.items()):
        where = PlacementGroupSchedulingStrategy(group, index)
        actor = ray.remote(_Actor).options(num_cpus=1, scheduling_strategy=where).remote()
        actors.append((f"{nodes.get(node_id, 'node')}/{node_id[:8]}", actor))
    return actors


async def _call(name: str, actor: Any, message: bytes) -> bytes | BackendError:
    from ray.exceptions import RayError, RayTaskError

    try:
        return bytes(await actor.call.remote(message))
    except RayTaskError as error:
        return BackendError(
            f"host {name} cannot run the harness: {error.cause!r}. "
            "Install the same loadgen-harness[ray] on every node"
        )
    except RayError as error:
        return BackendError(f"host {name} died. Ray says: {str(error).strip().splitlines()[-1]}")


async def serve(descriptor: int) -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    address, count = await wire.receive(reader)
    try:
        _join(address)
        hosts = await asyncio.to_thread(_place, count)
    except BackendError as error:
        writer.write(wire.encode(error))
        return
    writer.write(wire.encode([name for name, _ in hosts]))

    async def relay(key: int, host: int, message: bytes) -> None:
        writer.write(wire.encode([(key, await _call(*hosts[host], message))]))

    async with asyncio.TaskGroup() as calls:
        with suppress(EOFError, OSError):
            while True:
                key, job = await wire.receive(reader)
                calls.create_task(relay(key, *job))
        os._exit(0)  # The harness has gone.


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
    os._exit(0)
