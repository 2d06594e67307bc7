"""Runs against real vLLM and SGLang, which .ci/install-real-servers installs.

A start takes a minute or two, so each server starts once, by `--launch`, for all its tests.
"""

import asyncio
import os
import shlex
import socket
import subprocess
import sys
import urllib.request
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import loadgen_harness as lh
from harness.cli import commands
from harness.config.plan import resolve
from harness.execution.session import open_session
from loadgen_harness.spec import RunSpec
from loadgen_harness.telemetry import read_telemetry
from tests.harness.conftest import is_running
from tests.real_servers.held_run import HELD

ROOT = Path(__file__).parents[2]
START = ROOT.parent / "shared/tools/real_servers/start.sh"
BENCHMARK = Path(__file__).with_name("tiny.toml")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NGRAM = '{"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":3,"prompt_lookup_min":1}'
SERVERS = {
    "vllm": ("vllm", []),
    "vllm-ngram": ("vllm", ["--speculative-config", NGRAM]),
    "sglang": ("sglang", []),
}
CACHE_COUNTERS = {
    "vllm": ("prefix_cache_hits_total", "prefix_cache_queries_total"),
    "sglang": ("cached_tokens_total", "prompt_tokens_total"),
}
SHARED_PREFIX = "--shared-prefix-len 130 --isl 16 --osl 1 --requests 3"
"""On a CPU, vLLM caches blocks of 128 tokens."""
TURNS = "--turns 2 --isl 130 --osl 2 --requests 1"
WARM_UP_TOKENS = (37, 8)
"""Those of the first sample's prompt and reply, which every run starts with."""

pytestmark = pytest.mark.skipif(
    not os.environ.get("REAL_SERVERS_DIR"),
    reason="needs REAL_SERVERS_DIR, the folder that .ci/install-real-servers prints",
)


@dataclass
class RealServer:
    kind: str
    speculates: bool
    venv: Path
    port: int
    launcher: psutil.Popen
    folder: Path
    """Holds the run that launched it."""

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def counter(self, name):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/metrics", timeout=120) as page:
            families = list(text_string_to_metric_families(page.read().decode()))
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            # SGLang sends itself requests, which are not streamed.
            if sample.name == f"{self.kind}:{name}" and sample.labels.get("is_streaming") != "false"
        )

    def tokens(self):
        return self.counter("prompt_tokens_total"), self.counter("generation_tokens_total")

    def run(self, flags):
        """Make a run, and assert that it counted the tokens that the server counted."""
        before = self.tokens()
        result = run(f"--url {self.url} --ready-timeout 300 {flags}", Path("out"))
        assert self.tokens() == tokens_after(result, before)
        return result


def run(flags, folder, command="run"):
    argv = [command, f"--benchmark={BENCHMARK}", f"--output-dir={folder}", *flags.split()]
    commands.execute(argv)
    return lh.load(folder)


def tokens_after(result, before):
    """Add the tokens of a run and of its warm-up to the server's counters."""
    counted = result.tokens.input, result.tokens.output
    return tuple(map(sum, zip(before, WARM_UP_TOKENS, counted, strict=True)))


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def port():
    """A port that stays bound, so that nothing else is given it while a server loads."""
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]


@pytest.fixture(scope="module", params=SERVERS)
def server(request, port, tmp_path_factory):
    kind, flags = SERVERS[request.param]
    venv = Path(os.environ["REAL_SERVERS_DIR"], kind)
    folder = tmp_path_factory.mktemp(request.param)
    start = shlex.join(map(str, [START, kind, venv, "--port", port, *flags]))
    argv = ["run", "--benchmark", BENCHMARK, "--launch", start, "--ready-timeout=900"]
    with psutil.Popen(
        [sys.executable, "-m", "tests.real_servers.held_run", *argv, "--output-dir", folder],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as launcher:
        assert f"{HELD}\n" in launcher.stdout, f"the server did not start; see {folder}"
        yield RealServer(kind, bool(flags), venv, port, launcher, folder)


@pytest.fixture(scope="session")
def local(tmp_path_factory):
    """The local engine's accuracy run."""
    flags = "--accuracy --device cpu --threads 1 --speculative-steps 0"
    return run(flags, tmp_path_factory.mktemp("local"))


def replies(result):
    columns = ["sample", "text", "input_tokens", "output_tokens", "finish_reason"]
    return sorted(result.requests[columns].values.tolist())


def codes(findings):
    return [finding.code for finding in findings]


def test_the_launched_server_is_detected(server):
    result = lh.load(server.folder)
    [site_packages] = server.venv.glob("lib/*/site-packages")
    [installed] = distributions(name=server.kind, path=[str(site_packages)])
    [endpoint] = result.settings["backend"]["endpoints"]

    assert (result.backend, result.model) == (server.kind, MODEL)
    assert (endpoint["version"], result.settings["context_length"]) == (installed.version, 2048)


def test_offline(server, local):
    """This checks the run that launched the server, so it must come before any other run."""
    result = lh.load(server.folder)

    assert (result.status, result.tokens, result.retokenized) == ("valid", local.tokens, 0)
    assert server.tokens() == tokens_after(result, (0, 0))
    assert result.warnings == result.deviations == []
    if server.speculates:
        assert result.speculation.steps == 3
        assert result.speculation.tokens_per_step > 1
    else:
        assert result.speculation is None


def test_server(server, local):
    """A valid run has 459 requests, which would take minutes."""
    result = server.run("--scenario Server --min-queries 4")

    assert (codes(result.reasons), result.tokens) == (["too_few_requests"], local.tokens)


def test_accuracy_by_ids(server, local):
    result = server.run("--accuracy")

    assert set(local.requests.finish_reason) == {"stop", "length"}
    assert replies(result) == replies(local)
    assert (result.accuracy, result.retokenized, result.warnings) == (local.accuracy, 0, [])


def test_accuracy_by_chat(server, local):
    result = server.run("--accuracy --api chat")

    assert replies(result) == replies(local)
    assert result.accuracy == local.accuracy
    assert codes(result.warnings) == (["retokenized"] if server.kind == "sglang" else [])


def test_test06(server):
    result = server.run("--scenario Server --compliance TEST06")

    assert (result.status, result.retokenized) == ("valid", 0)
    assert (result.folder / "TEST06/verify_accuracy.txt").read_text().count("pass: True") == 3


@pytest.mark.parametrize(
    "flags",
    [
        SHARED_PREFIX,
        f"{TURNS} --api chat",
        f"{TURNS} --no-prefix-cache",
        f'{SHARED_PREFIX} --extra-body {{"stream_options":null}}',
    ],
    ids=["shared prefix", "turns", "no cache", "no usage"],
)
def test_bench_reports_the_hit_rate_of_the_servers_metrics(server, flags):
    if server.speculates:
        pytest.skip("the same server has been tested without speculation")
    before = list(map(server.counter, CACHE_COUNTERS[server.kind]))
    result = run(f"--url {server.url} --ready-timeout 300 {flags}", Path("out"), "bench")
    after = map(server.counter, CACHE_COUNTERS[server.kind])
    cached, queried = (new - old for new, old in zip(after, before, strict=True))
    # The warm-up is the first prompt reversed, or by chat one short message.
    queried -= 34 if "--api chat" in flags else result.requests.input_tokens[0]

    assert (result.status, queried) == ("valid", result.tokens.input)
    assert result.prefix_cache.hit_rate == pytest.approx(cached / queried)
    assert cached == 0 if "--no-prefix-cache" in flags else cached >= 128
    if "stream_options" in flags:
        assert result.requests.cached_tokens.isna().all()
    [series] = read_telemetry(result.folder).servers
    last = {name: values[-1] for name, values in series.metrics.items()}
    assert (last["cached_tokens"], last["queried_tokens"]) == (cached, queried)
    assert {"running", "waiting", "kv_usage", "preemptions"} < last.keys()


def test_logprobs_name_the_greedy_token(server):
    if server.kind == "vllm":
        pytest.skip("test_experiment.py asks vLLM")
    plan = resolve(RunSpec(benchmark=str(BENCHMARK), url=(server.url,)))

    async def ask():
        async with open_session(plan, commands.make_backend(plan), Path()) as session:
            top = await session.backend.top_logprobs(session.tokenizer.encode("salt and"))
            return len(top), session.tokenizer.decode([max(top, key=top.get)])

    assert asyncio.run(ask()) == (20, " the")  # The local engine's choice too.


def test_launch_stops_the_server_and_its_children(server):
    """This must come last."""
    processes = server.launcher.children(recursive=True)
    assert "POST /v1/completions" in (server.folder / "server.log").read_text()
    assert len(processes) > 2  # The supervisor, the server and its engine.

    server.launcher.stdin.close()

    assert server.launcher.wait(120) == 0
    assert not list(filter(is_running, processes))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", server.port))
