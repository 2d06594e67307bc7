"""`--ray-address`: sharding with workers in this process, and with CI=true on real Ray."""

import itertools
import json
import os
import signal
import socket
import sys
import threading
import time
from collections import Counter
from dataclasses import replace

import pytest
from tokenizers import ByteLevelBPETokenizer

import loadgen_harness as lh
from backends import DraftCounts, Usage
from backends.metering import BackendStats
from harness.cli import commands
from harness.execution.hosts import cluster, driver, worker
from harness.load.conversations import Shard
from tests.backends.fake_server import completion, models, page, serving
from tests.harness.ray_cluster import SKEW_S, kill_with_children, ray_cluster
from tests.harness.scripted import ScriptedBackend, ready_s
from tests.harness.test_agentic import agent, model, replay, serve  # noqa: F401

# ruff: noqa: F811

on_ray = pytest.mark.skipif(not os.environ.get("CI"), reason="Ray starts slowly; CI=true runs it")
KEYS = {"env": "sk-from-the-environment", "header": "key-in-a-header", "url": "key-in-the-url"}
SHARED_PREFIXES = "--isl 20 --osl 3 --shared-prefix-len 64 --prefix-groups 3 --seed 7"
FIRST_TOKEN_S = 0.02


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A tokenizer from which synthetic prompts can be made."""
    folder, tokenizer = tmp_path_factory.mktemp("words"), ByteLevelBPETokenizer()
    text = " ".join(map("".join, itertools.product("bcdfg", "aeiou", "klmn")))
    tokenizer.train_from_iterator([f" {text}"] * 2, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


@pytest.fixture
def server():
    def reply(seen):
        server.before_reply(seen)
        time.sleep(FIRST_TOKEN_S)
        return completion([9] * seen.body["max_tokens"], "length")

    routes = {"/v1/models": models("vllm", max_model_len=4096), "/v1/completions": reply}
    routes["/health"] = page({})
    with serving(routes) as server:
        server.before_reply = lambda seen: None
        yield server


@pytest.fixture
def bench(command, benchmark_file, words, tmp_path, server):
    numbers = itertools.count()

    def bench(flags, word="bench"):
        server.seen.clear()
        folder = tmp_path / f"out{next(numbers)}"
        argv = [word, "--benchmark", benchmark_file, "--url", server.url, "--output-dir", folder]
        argv += ["--tokenizer", words, "--metrics-interval", 0]
        outcome = command(*argv, *flags.split(), folder=folder)
        outcome.sent = [seen for seen in server.seen if "x-session-id" in seen.headers]
        return outcome

    return bench


@pytest.fixture
def relays(monkeypatch):
    """Three workers in this process, in place of Ray's. Holds each relay that was started."""
    started = []

    class Relay:
        def __init__(self, *_):
            self.workers, self.is_closed = [worker.HostWorker() for _ in range(3)], False
            started.append(self)

        async def spawn(self, _):
            return [f"node/{index}" for index in range(3)]

        async def ask(self, job):
            return await self.workers[job[0]].answer(job[1])

        async def close(self):
            self.is_closed = True
            for each in self.workers:
                if each._session:
                    await each._session.backend.close()

    monkeypatch.setattr(cluster, "Child", Relay)
    monkeypatch.setattr(worker, "skip_torch", lambda: None)
    monkeypatch.setattr(driver, "_LEAD_S", 0.02)
    monkeypatch.setenv("OPENAI_API_KEY", "")
    interval_s = sys.getswitchinterval()
    yield started
    sys.setswitchinterval(interval_s)


def requests_of(outcome):
    """Each request's conversation, pass and body, without the id of the run."""
    ids = {seen.body["cache_salt"].partition("-")[0] for seen in outcome.sent}
    assert len(ids) == 1, "every host has the same salts"
    return sorted(
        json.dumps([seen.headers["x-session-id"], seen.body]).replace(*ids, "")
        for seen in outcome.sent
    )


def starts_of(outcome):
    return {row["conversation"]: ready_s(row) for row in outcome.rows if not row["turn"]}


def assert_same_work(one, several, hosts):
    assert (one.status, several.status) == (0, 0), several.err
    assert requests_of(several) == requests_of(one)
    for key in ("requests", "tokens", "prefix_cache", "settings"):
        assert several.result[key] == one.result[key]
    ideal = (sum(row["ideal_cached_tokens"] for row in each.rows) for each in (one, several))
    assert next(ideal) == next(ideal)
    own = several.result["hosts"]
    assert len(own) == hosts
    assert {each["name"]: each["completed"] for each in own} == Counter(
        row["host"] for row in several.rows
    )
    assert own[-1]["name"] in (several.folder / "report.html").read_text()
    total = several.result["tokens_per_s"]
    assert sum(each["tokens_per_s"] for each in own) == pytest.approx(total)
    homes = {(row["conversation"], row["host"]) for row in several.rows}
    assert len(homes) == len(starts_of(several))


@pytest.mark.parametrize(("hosts", "slots"), [(1, 1), (3, 3), (2, 5), (4, 6)])
def test_each_conversation_is_in_one_shard(hosts, slots):
    for host in range(hosts):
        shard = Shard(host, hosts, slots)
        own = [number for number in range(10 * slots) if shard.has(number)]
        assert own == list(map(shard.nth, range(10 * len(shard.part_of(slots)))))
    owners = [sum(Shard(h, hosts, slots).has(n) for h in range(hosts)) for n in range(50)]
    assert owners == [1] * 50


@pytest.mark.parametrize(
    "load",
    [
        f"{SHARED_PREFIXES} --request-rate 200 --requests 20 --turns 2",
        f"{SHARED_PREFIXES} --request-rate 200 --duration 0.1 --max-concurrency 7",
        "--dataset trace.jsonl --replay --block-size 16",
    ],
)
def test_hosts_keep_the_schedule_and_the_ideal_hit_rate(bench, relays, tmp_path, load):
    rows = (
        {"timestamp": 10 * n, "input_length": 32, "output_length": 2, "hash_ids": [0, n % 4 + 1]}
        for n in range(10)
    )
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    one, several = bench(load), bench(f"{load} --ray-address auto")

    assert_same_work(one, several, 3)
    assert starts_of(several) == starts_of(one)
    assert one.result["prefix_cache"]["ideal_hit_rate"] > 0.5
    assert several.result["window"]["requests"] >= len(starts_of(one))


def test_a_closed_loop_keeps_its_concurrency_and_its_count(bench, relays, server):
    load = f"{SHARED_PREFIXES} --concurrency 5 --requests 20"
    one = bench(load)
    all_users = threading.Barrier(5, timeout=60)
    server.before_reply = lambda seen: "x-session-id" in seen.headers and all_users.wait()
    several = bench(f"{load} --ray-address auto")

    assert_same_work(one, several, 3)
    assert [each["completed"] for each in several.result["hosts"]] == [8, 8, 4]
    assert list(starts_of(several).values()).count(0) == 5


def test_hosts_share_a_limit_below_the_concurrency(bench, relays):
    load = "--isl 8 --osl 2 --concurrency 6 --max-concurrency 2 --requests 12"
    outcome = bench(f"{load} --ray-address auto")

    spans = [(row["sent_s"], row["done_s"]) for row in outcome.rows]
    assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) <= 2
    assert sorted(starts_of(outcome)) == list(range(12))


def test_no_hosts_warm_up_fills_the_cache(bench, relays, server):
    outcome = bench(f"{SHARED_PREFIXES} --concurrency 3 --requests 3 --ray-address auto")

    warm_ups = [seen for seen in server.seen if seen.body and seen not in outcome.sent]
    starts = [{str(seen.body["prompt"][:8]) for seen in each} for each in (warm_ups, outcome.sent)]
    assert len(warm_ups) == 4 and set.isdisjoint(*starts)


def test_an_agentic_replay_is_scored_from_every_hosts_replies(replay, serve, relays):
    with serve(agent()) as server:
        result = replay(
            f"--url {server.url} --concurrency 2 --requests 4 --ray-address auto"
        ).result

    assert [each["completed"] for each in result["hosts"]] == [4, 2]
    assert result["accuracy"] == {"inline_accuracy": 75, "tokens_per_sample": 8}
    assert result["deviations"] == []


def test_the_count_follows_the_warm_up_and_the_window_ends_with_the_first_host(bench, relays):
    outcome = bench(
        f"{SHARED_PREFIXES} --concurrency 3 --warmup 0.1 --requests 8 --ray-address auto"
    )

    assert sum(start >= 0.1 for start in starts_of(outcome).values()) == 8
    ends = {row["host"]: row["done_s"] for row in outcome.rows}
    window = outcome.result["window"]
    assert window["end_s"] == (max if window["includes_drain"] else min)(ends.values())


def test_a_sweep_keeps_its_workers_and_makes_whole_passes(bench, relays):
    outcome = bench("--concurrency 1,4 --min-queries 7 --ray-address auto", "sweep")

    assert outcome.status == 0
    assert [relay.is_closed for relay in relays] == [True]
    for level, hosts in ((1, 1), (4, 3)):
        run = outcome / f"concurrency-{level}"
        assert Counter(row["sample"] for row in run.rows) == dict.fromkeys(range(6), 2)
        assert len(lh.load(run.folder).hosts) == hosts


class Drafting(ScriptedBackend):
    async def generate(self, request):
        async for chunk in super().generate(request):
            if chunk.finish_reason:
                drafts = DraftCounts(decode_steps=1, drafted=[1], accepted=[1])
                chunk = replace(chunk, drafts=drafts, usage=Usage(input_tokens=100))
            yield chunk


class LateCounters(Drafting):
    def __init__(self, queried):
        super().__init__()
        self.queried = iter(queried)

    async def begin_run(self):
        pass

    async def end_run(self):
        return BackendStats(cached_tokens=150, queried_tokens=next(self.queried))


@pytest.mark.parametrize(("queried", "hit_rate"), [([300, 600], 0.25), ([300, 300], None)])
def test_the_result_has_every_hosts_counts(bench, relays, monkeypatch, queried, hit_rate):
    monkeypatch.setattr(commands, "make_backend", lambda _: LateCounters(queried))
    monkeypatch.setattr(worker, "make_backend", lambda _: Drafting())
    monkeypatch.setattr(driver, "_LATE_COUNTER_WAITS_S", [0])
    result = bench("--concurrency 3 --requests 6 --ray-address auto").result

    assert result["speculation"]["drafts_by_position"] == [6]
    assert result["prefix_cache"]["hit_rate"] == hit_rate
    [warning] = [text for text in result["warnings"] if "prompt length" in text]
    assert warning.startswith("on host node/0 (and 2 others): ")
    assert result["client"]["workers"] == 3
    assert result["client"]["cpu_s"] >= sum(each["client"]["cpu_s"] for each in result["hosts"]) > 0


@pytest.mark.parametrize("cached", [None, 0])
def test_the_cache_is_warned_of_only_if_no_host_hears_of_it(bench, relays, monkeypatch, cached):
    class Unknown(ScriptedBackend):
        async def start(self):
            return replace(await super().start(), name="openai")

        async def generate(self, request):
            async for chunk in super().generate(request):
                yield replace(chunk, usage=Usage(cached_tokens=cached))

    for module in (commands, worker):
        monkeypatch.setattr(module, "make_backend", lambda _: Unknown())
    result = bench("--requests 2 --no-prefix-cache --ray-address auto").result

    assert any("no cached tokens" in text for text in result["warnings"]) == (cached is None)


def test_a_host_with_another_version_is_refused(bench, relays, monkeypatch):
    theirs = cluster.package_versions() | {"tokenizers": "0.1"}
    monkeypatch.setattr(worker, "package_versions", lambda: theirs)
    outcome = bench("--ray-address auto")

    assert (outcome.status, outcome.sent) == (2, [])
    assert "host node/0 has tokenizers 0.1" in outcome.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --hosts 2", "LoadGen stays on one host"),
        ("find-peak --ray-address auto", "LoadGen stays on one host"),
        ("submit --ray-address auto", "LoadGen stays on one host"),
        ("bench --ray-address auto", "the local engine stays on one host"),
        ("sweep --ray-address auto", "the local engine stays on one host"),
        ("bench --hosts 2", "--hosts needs --ray-address"),
        ("bench --ray-address local", "needs auto, or the head node's HOST:PORT"),
    ],
)
def test_what_stays_on_one_host_says_so(command, line, message):
    outcome = command(*line.split())

    assert outcome.status == 2 and message in outcome.err


@pytest.fixture(scope="module")
def two_nodes():
    with ray_cluster() as started:
        yield started


@pytest.fixture
def nodes(two_nodes, monkeypatch):
    for name, value in two_nodes.token.items():
        monkeypatch.setenv(name, value)
    return two_nodes


@on_ray
def test_a_cluster_that_is_too_small_or_absent_is_an_error(bench, nodes):
    small = bench(f"--ray-address {nodes.address} --hosts 3")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        absent = bench(f"--ray-address 127.0.0.1:{closed.getsockname()[1]}")

    assert (small.status, absent.status) == (2, 2)
    assert "needs 3 hosts, and the Ray cluster has 2 nodes" in small.err
    assert "cannot join the Ray cluster" in absent.err


@on_ray
def test_two_nodes_do_what_one_host_does_though_one_clock_is_skewed(bench, nodes, tmp_path):
    rows = ({"prompt": f"{' bak' * 18} {n}"} for n in range(12))
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    # The nodes have another working folder, so they lack the file.
    load = "--dataset rows.jsonl --osl 4 --request-rate 20 --requests 30"
    one, two = bench(load), bench(f"{load} --ray-address {nodes.address} --hosts 2")

    assert_same_work(one, two, 2)
    assert starts_of(two) == starts_of(one)
    assert nodes.addresses() == {"127.0.0.1"}
    hosts = sorted(two.result["hosts"], key=lambda each: each["clock_offset_s"])
    for host, skew_s in zip(hosts, (0, SKEW_S), strict=True):
        assert abs(host["clock_offset_s"] - skew_s) <= host["clock_error_ms"] / 1000 + 1e-5
    for row in two.rows:
        assert row["scheduled_s"] <= row["sent_s"] < row["done_s"] < SKEW_S / 2
        assert row["first_token_s"] - row["sent_s"] >= FIRST_TOKEN_S


@on_ray
def test_ctrl_c_keeps_the_rows_and_ray_never_stores_a_key(
    launch, nodes, server, benchmark_file, words, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", KEYS["env"])
    for path, answer in list(server.routes.items()):
        server.routes[f"{path}?key={KEYS['url']}"] = answer
    flags = f"--url {server.url}?key={KEYS['url']} --header x-key={KEYS['header']} --isl 8 --osl 2"
    flags += f" --concurrency 2 --duration 600 --ray-address {nodes.address}"
    flags += f" --benchmark {benchmark_file} --tokenizer {words}"
    harness = launch("-m", "loadgen_harness", "bench", *flags.split())
    harness.wait_for_rows(10)
    os.killpg(harness.process.pid, signal.SIGINT)
    outcome = harness.finish(60)

    assert (outcome.status, outcome.result["status"]) == (130, "interrupted")
    assert outcome.result["requests"]["completed"] == len(outcome.rows) >= 10
    assert all(each["client"] for each in outcome.result["hosts"])
    nodes.wait_until_no_actor_is_left()
    sent = {(seen.headers["authorization"], seen.headers["x-key"]) for seen in server.seen}
    assert sent == {(f"Bearer {KEYS['env']}", KEYS["header"])}
    stored = b"".join(path.read_bytes() for path in nodes.files())
    assert b"_Actor" in stored
    assert [key for key in KEYS.values() if key.encode() in stored] == []


@on_ray
def test_a_killed_node_fails_the_run_and_loses_no_finished_row(bench, nodes, server, tmp_path):
    """It runs last, since it leaves one node. Each user's fourth request gets no reply."""
    released = threading.Event()

    def hold(seen):
        if int(seen.headers.get("x-session-id", "0").rpartition("-")[2]) >= 6:
            released.wait()

    def kill_after_the_rows():
        rows = tmp_path / "out0" / "requests.jsonl"
        while not (rows.exists() and rows.read_text().count("\n") == 6):
            if released.wait(0.05):
                return
        kill_with_children(nodes.second_node)

    server.before_reply = hold
    threading.Thread(target=kill_after_the_rows, daemon=True).start()
    try:
        outcome = bench(f"--isl 8 --osl 2 --concurrency 2 --ray-address {nodes.address}")
    finally:
        released.set()

    result = outcome.result
    [dead] = [each for each in result["hosts"] if each["client"] is None]
    assert (outcome.status, result["status"], result["tokens_per_s"]) == (1, "failed", None)
    assert f"host {dead['name']} died" in outcome.reasons
    assert dead["clock_offset_s"] == pytest.approx(SKEW_S, abs=100) and dead["completed"] == 3
    assert sorted(starts_of(outcome)) == list(range(6))
