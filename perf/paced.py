"""Start the paced server, and measure a client's CPU and memory while it streams from it."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from loadgen_harness.benchmarks import DEFAULT_BENCHMARK, load_benchmark

TOKENIZER = load_benchmark(DEFAULT_BENCHMARK).model
_POLL_S = 0.1
_ENVIRONMENT = {
    "NO_PROXY": "127.0.0.1",
    "OPENAI_API_KEY": "none",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
}
_SCRIPT = Path(__file__).parents[1] / "tests/paced_server.py"
_SETUP_CONNECTIONS = 5
"""With more connections than this, a client counts as streaming."""


@dataclass(frozen=True)
class PacedProcess:
    url: str
    process: psutil.Process
    idle_files: int


@dataclass(frozen=True)
class Cost:
    """The resources that a command's whole process tree used."""

    cpu_s: float
    """CPU time while the server streamed, so without start-up and reporting."""
    rss_mib: float


@contextmanager
def paced_server(**options: float | Path) -> Iterator[PacedProcess]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with subprocess.Popen([sys.executable, _SCRIPT, *flags], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            url = process.stdout.readline().decode().strip()
            server = psutil.Process(process.pid)
            yield PacedProcess(url, server, server.num_fds())
        finally:
            process.kill()


def harness_command(
    servers: Sequence[PacedProcess], folder: Path, flags: str, command: str = "run"
) -> list[str]:
    urls = [f"--url={server.url}" for server in servers]
    fixed = [f"--tokenizer={TOKENIZER}", f"--output-dir={folder / 'run'}"]
    fixed += ["--min-duration=0"] if command == "run" else []
    return [sys.executable, "-m", "harness", command, *urls, *fixed, *flags.split()]


def read_result(folder: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Read the result.json and the rows of requests.jsonl that `harness_command` wrote."""
    rows = (folder / "run/requests.jsonl").read_text().splitlines()
    return json.loads((folder / "run/result.json").read_text()), list(map(json.loads, rows))


def run_metered(command: Sequence[str], servers: Sequence[PacedProcess], folder: Path) -> Cost:
    log = folder / "output.txt"
    with log.open("wb") as output:
        client = psutil.Popen(
            command,
            cwd=folder,
            env=os.environ | _ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    cpu_by_pid: dict[int, float] = {}
    began = ended = served = 0.0
    rss = files = 0
    while client.poll() is None:
        time.sleep(_POLL_S)
        rss = max(rss, _sample(client, cpu_by_pid))
        files = max(files, sum(map(_streams, servers)))
        before, served = served, sum(sum(server.process.cpu_times()[:2]) for server in servers)
        if not files:
            began = sum(cpu_by_pid.values())
        if served > before:
            ended = sum(cpu_by_pid.values())
    if client.returncode:
        sys.exit(f"{command[0]} ended with status {client.returncode}:\n{log.read_text()[-3000:]}")
    if not files or ended <= began:
        sys.exit(f"{command[0]} had too few streams, or had them too briefly, to be metered")
    return Cost(ended - began, rss / 2**20)


def _streams(server: PacedProcess) -> int:
    return int(server.process.num_fds()) - server.idle_files - _SETUP_CONNECTIONS


def _sample(root: psutil.Process, cpu_by_pid: dict[int, float]) -> int:
    rss = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error), process.oneshot():
                cpu_by_pid[process.pid] = sum(process.cpu_times()[:2])
                rss += process.memory_info().rss
    return rss
