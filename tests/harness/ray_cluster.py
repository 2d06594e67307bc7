"""A Ray cluster of two nodes on loopback, which contacts nothing else."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
SKEW_S = 100_000
"""How far the monotonic clock of the second node is ahead."""

_START = """
import os, sys
from ray.cluster_utils import Cluster

cluster, small = Cluster(), {"object_store_memory": 80 * 2**20}
cluster.add_node(include_dashboard=False, no_monitor=True, include_log_monitor=False, **small)
os.environ["PYTHONPATH"] = sys.argv[1] + os.pathsep + os.environ["PYTHONPATH"]
[raylet] = cluster.add_node(**small).all_processes["raylet"]
print(cluster.address, raylet.process.pid, flush=True)
sys.stdin.read()
"""
_SKEW = f"""
import time
monotonic = time.monotonic
time.monotonic = lambda: monotonic() + {SKEW_S}
"""
_ONLY_LOOPBACK = {
    # Ray binds to loopback, and does not find its address by a socket to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # It would report that the statistics are off.
}


class RayCluster:
    def __init__(self, folder):
        self.folder = folder
        self.token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        # Without this file in its home, the head asks the clouds' metadata servers where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        (skewed := folder / "skewed").mkdir()
        (skewed / "sitecustomize.py").write_text(_SKEW)
        paths = {"HOME": str(folder), "RAY_TMPDIR": str(folder), "PYTHONPATH": str(ROOT)}
        self.owner = psutil.Popen(
            [sys.executable, "-c", _START, skewed],
            cwd=folder,
            env=os.environ | self.token | paths | _ONLY_LOOPBACK,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def has_started(self):
        if not (line := self.owner.stdout.readline()):
            return False
        self.address, pid = line.split()
        assert self.address.startswith("127.0.0.1:")
        self.second_node = psutil.Process(int(pid))
        return True

    def wait_until_no_actor_is_left(self):
        deadline = time.monotonic() + 120
        while any(title.startswith("ray::_Actor") for title in self._titles()):
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def _titles(self):
        for process in self.owner.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                yield " ".join(process.cmdline())

    def addresses(self):
        """Return the hosts at both ends of all the cluster's sockets."""
        ends = []
        for process in self.owner.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                ends += [
                    end for each in process.net_connections() for end in (each.laddr, each.raddr)
                ]
        return {end.ip.removeprefix("::ffff:") for end in ends if end}

    def files(self):
        return [path for path in self.folder.rglob("*") if path.is_file()]


def kill_with_children(parent):
    with suppress(psutil.NoSuchProcess):
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def ray_cluster():
    # Ray gives a node a fixed 30 s to start, which a busy machine can miss.
    for _ in range(3):
        # pytest's folders are too deep for the path of a socket.
        with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
            cluster = RayCluster(Path(folder))
            try:
                if cluster.has_started():
                    yield cluster
                    return
            finally:
                kill_with_children(cluster.owner)
                cluster.owner.communicate()
    raise RuntimeError("Ray did not start; its errors are in the captured output")
