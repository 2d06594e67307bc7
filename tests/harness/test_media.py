"""Images and audio, from the data file to a stand-in server and into a submission."""

import asyncio
import io
import json
import os
import pickle
import shutil
import tracemalloc
from base64 import b64decode, b64encode
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow
import pytest
from PIL import Image

from accuracy.log import read_logged_texts
from accuracy.scripts import script_of
from backends import BackendOptions, Request
from backends.http.address import parse_address
from backends.http.dialects.ollama import Ollama
from backends.http.events import read_openai
from backends.http.streamer import Streamer, StreamRequest
from backends.http.upload import encode_body
from dataset import DatasetError, iter_rows, read_rows
from loadgen_harness.benchmarks import load_benchmark
from loadgen_harness.media import data_url, store, with_images
from submission_checker.tree import check_tree
from tests.harness.media_server import PRODUCT, TRANSCRIPTS, chat_stream, media_server, png, wav

QUICK = "--min-duration 0"
slow = pytest.mark.skipif(not os.environ.get("CI"), reason="makes many runs; CI=true runs it")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with media_server() as server:
        yield server


@pytest.fixture
def send(command, server, benchmark_file, tmp_path):
    def send(flags, into="out"):
        given = f"--url {server.url} --tokenizer {benchmark_file.parent / 'model'}"
        return command(*f"{flags} {given} --output-dir {into}".split(), folder=tmp_path / into)

    return send


def write(rows, name="data/rows.jsonl"):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def as_url(content):
    return f"data:image/png;base64,{b64encode(content).decode()}"


def images_in(body):
    content = body["messages"][-1]["content"]
    urls = [part["image_url"]["url"] for part in content if "image_url" in part]
    return [b64decode(url.partition(",")[2]) for url in urls]


def clips(*texts):
    rows = [{"audio": f"{n}.wav", "text": text} for n, text in enumerate(texts, 1)]
    path = write(rows)
    for number, row in enumerate(rows, 1):
        path.with_name(row["audio"]).write_bytes(wav(number / 2))
    return path


@pytest.mark.parametrize("how", [f"run --mode both {QUICK}", "bench"])
def test_images_of_every_source_arrive_unchanged(send, server, how):
    parts = [
        {"type": "image_url", "image_url": {"url": as_url(png(4)), "detail": "low"}},
        {"type": "text", "text": "w14"},
    ]
    rows = [
        {"prompt": "w11", "image": "a.png", "reference": "x"},
        {"prompt": "w12", "images": [f"{server.url}/b.png", "a.png"], "system": "w9"},
        {"messages": [{"role": "user", "content": parts}]},
        {"prompt": "w15"},
    ]
    write(rows).with_name("a.png").write_bytes(large := png(1, 3 * 2**20))
    server.files["/b.png"] = png(2)

    outcome = send(f"{how} --dataset data/rows.jsonl")

    assert outcome.status == 0, outcome.err + outcome.out
    sent = [images_in(body) for body in server.bodies]
    assert {tuple(each) for each in sent} == {(large,), (png(2), large), (png(4),), ()}
    assert [{"role": "user", "content": parts}] in [body["messages"] for body in server.bodies]
    assert server.fetched.count("/b.png") == 1
    result = (outcome if how == "bench" else outcome / "accuracy").result
    assert result["tokens"]["input"] == 4 * 77
    if how != "bench":
        assert (outcome.folder / "accuracy/samples.jsonl").stat().st_size < 2000


def test_parquet_holds_images_as_bytes(tmp_path):
    images = [{"bytes": png(n), "path": None} for n in (1, 2)]
    pd.DataFrame({"question": ["a", "b"], "image": images}).to_parquet(tmp_path / "a.parquet")
    found = [b"".join(row.media[0].pieces()) for row in read_rows(tmp_path / "a.parquet")]
    assert found == [as_url(png(n)).encode() for n in (1, 2)]


def test_a_parquet_file_of_images_is_never_in_memory(tmp_path):
    images = [png(n % 256) + os.urandom(20_000) for n in range(1000)]
    table = pd.DataFrame({"question": "a", "image": images})
    table.to_parquet(path := tmp_path / "a.parquet", row_group_size=50)
    pooled = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    held = [
        tracemalloc.get_traced_memory()[0] + pyarrow.total_allocated_bytes() - pooled
        for _ in iter_rows(path)
    ]
    tracemalloc.stop()
    assert max(held) < path.stat().st_size / 2


@pytest.mark.parametrize(
    ("column", "value", "problem"),
    [
        ("image", "gone.png", "'gone.png' cannot be read: No such file"),
        ("image", "empty", "'empty' is empty"),
        ("image", "large", "over the limit"),
        ("image", "text", "is not one of PNG, JPEG"),
        ("image", ".", "is not a file"),
        ("image", 7, "must be a path, a URL or"),
        ("image", "data:image/png;base64,A", "not valid base64"),
        ("image", "URL/gone.png?key=secret", r"/gone.png' cannot be fetched: HTTP 404"),
        ("audio", "gone.wav", "No such file"),
        ("audio", "text", "is not WAV"),
        ("audio", "silent", "has no samples"),
        ("audio", "", "has no audio"),
    ],
)
def test_a_bad_file_is_refused_with_its_row(server, tmp_path, monkeypatch, column, value, problem):
    monkeypatch.setattr("dataset.limits.MEDIA_BYTES", 2000)
    files = {"image": png(1), "audio": wav(0.1), "large": png(1, 2000), "silent": wav(0)}
    for name, content in (files | {"empty": b"", "text": b"<html>"}).items():
        (tmp_path / name).write_bytes(content)
    value = value.replace("URL", server.url) if isinstance(value, str) else value
    path = write([{"text": "a", column: each} for each in (column, value)], tmp_path / "a.jsonl")
    with pytest.raises(DatasetError, match=f"a.jsonl:2: .*{problem}"):
        read_rows(path)


def test_a_language_is_sent_as_its_code_or_named_in_a_warning(tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(0.1))
    rows = [{"audio": "a.wav", "language": each} for each in (" EN ", "pt-BR", "French")]
    rows = read_rows(write(rows, tmp_path / "a.jsonl"), warn=(warnings := []).append)
    assert [row.prompt[0]["content"][0].get("language") for row in rows] == ["en", "pt", None]
    assert any("a.jsonl:3: has a `language` that is not sent" in text for text in warnings)


def test_the_local_engine_says_that_it_takes_only_text(command):
    for flags in (f"run --dataset {clips('a')}", "bench --isl 8 --images 1"):
        outcome = command(*flags.split())
        assert (outcome.status, "the local engine takes only text" in outcome.err) == (2, True)


def test_synthetic_images_are_all_different(send, server):
    outcome = send(
        f"bench --dataset {write([{'prompt': 'w11'}])} --images 2 --image-size 48x32 --requests 3"
    )

    assert outcome.status == 0, outcome.err
    images = [image for body in server.bodies for image in images_in(body)]
    assert len(set(images)) == len(images) == 2 * 3
    assert {Image.open(io.BytesIO(image)).size for image in images} == {(48, 32)}
    assert outcome.result["tokens"]["input"] == 3 * 77
    assert "prompt length" not in outcome.out
    assert "--image-size needs" in send("bench --isl 8 --image-size 4by3", "other").err
    assert "pixels in all" in send("bench --isl 8 --image-size 8000 --images 2", "other").err


def test_bodies_that_a_server_does_not_read_take_no_memory():
    image = store(data_url(png(7, 12 * 2**20), "image/png"), "large", "image/png")

    async def peak_bytes():
        accepted = asyncio.Queue()
        server = await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1")
        address = parse_address(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", {})
        streamer = Streamer([address], 10)
        tracemalloc.start()
        call = StreamRequest(0, "/", encode_body({"url": image}), read_openai, 0)
        tasks = [asyncio.ensure_future(anext(streamer.stream(call))) for _ in range(4)]
        ends = [await accepted.get() for _ in tasks]
        for reader, _ in ends:
            await reader.readuntil(b"base64,")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        for task, (_, writer) in zip(tasks, ends, strict=True):
            task.cancel()
            writer.close()
        await streamer.close()
        server.close()
        return peak

    assert asyncio.run(peak_bytes()) < len(image) / 2


def test_ollama_and_workers_get_the_image_too():
    image = store(data_url(png(3), "image/png"), "a", "image/png")
    message = with_images({"role": "user", "content": "hi"}, [image])
    request = Request(input_ids=(), max_new_tokens=2, messages=[message])
    upload = encode_body(Ollama("m", BackendOptions()).route(request).body)
    body = json.loads(b"".join(pickle.loads(pickle.dumps(upload)).pieces()))
    expected = {"role": "user", "content": "hi", "images": [b64encode(png(3)).decode()]}
    assert body["messages"] == [expected]


@pytest.mark.parametrize("kind", TRANSCRIPTS)
def test_each_servers_transcript_is_read_and_scored(send, server, kind):
    server.owner, server.transcript = kind, lambda form: TRANSCRIPTS[kind]

    outcome = send(f"run --mode accuracy --dataset {clips('HELLO THERE WORLD', 'hello world')}")

    assert outcome.status == 0, outcome.err + outcome.out
    assert {row["text"] for row in outcome.rows} == {" Hello there, world."}
    assert outcome.result["accuracy"]["wer"] == 20
    assert {form["file"] for form in server.bodies} == {wav(0.5), wav(1)}
    assert server.bodies[-1]["stream"] == b"true"
    assert ("max_completion_tokens" in server.bodies[-1]) == (kind == "vllm")


@pytest.mark.parametrize("how", [f"run {QUICK}", "bench"])
def test_seconds_of_audio_are_reported(send, server, how):
    outcome = send(f"{how} --dataset {clips('a', 'b', 'c')}")
    assert all("file" in body for body in server.bodies)  # The warm-up too.
    result = outcome.result
    assert result["audio_s_per_s"] * result["duration_s"] == pytest.approx(0.5 + 1 + 1.5)
    assert "s transcribed a second" in outcome.out


def test_compare_takes_a_lower_error_rate_as_better(send, command, server):
    path = clips(*["hello there world"] * 5, "hello there world " * 9)
    send(f"run --mode accuracy --dataset {path}", "good")
    server.transcript = lambda form: chat_stream(["hello", " hello"])
    send(f"run --mode accuracy --dataset {path}", "bad")

    command("compare", "good", "bad", "--json", "found.json")

    [found] = json.loads(Path("found.json").read_text())["comparisons"]
    [wer] = [metric for metric in found["metrics"] if metric["name"] == "wer"]
    assert wer["ratio"] == pytest.approx(35 / 24)
    assert command("compare", "bad", "good", "--fail-on-regression", "1").status == 0
    page = Path("good/report.html").read_text()
    assert page.index("Sample 5") < page.index("Sample 0")


@pytest.fixture
def small(monkeypatch):
    """MLPerf's benchmarks with four samples and no minimum duration."""
    from loadgen_harness.benchmarks import loading

    load = loading._load_bundled
    monkeypatch.setattr(
        loading, "_load_bundled", lambda *key: replace(load(*key), samples=4, min_duration_s=0)
    )


def submit(send, flags):
    from tests.harness.test_submit import SYSTEM

    Path("box.json").write_text(json.dumps(SYSTEM))
    return send(f"submit --system box.json {flags}", "tree")


def errors_in_tree():
    findings = check_tree(Path("tree"), "v6.1").findings
    return [each.found for each in findings if each.level.value == "error"]


@slow
def test_whisper_is_submitted_with_its_characters_and_test01(send, server, small, monkeypatch):
    for module in ("harness.submit.repeat", "submission_checker.repeat"):
        monkeypatch.setattr(f"{module}.is_as_fast", lambda own, usual: True)
    server.model = "openai/whisper-large-v3"
    clips("a")
    row = {"transcript": "hello there world", "files": [{"fname": "/elsewhere/data/1.wav"}]}
    Path("data/dev-all-repack.json").write_text(json.dumps([row] * 4))

    outcome = submit(send, "--benchmark whisper")

    assert outcome.status == 0, outcome.err + outcome.out
    assert (server.bodies[-1]["language"], server.bodies[-1]["temperature"]) == (b"en", b"0.0")
    result = Path("tree/closed/Acme/results/box/whisper/Offline")
    logged = read_logged_texts(result / "accuracy/mlperf_log_accuracy.json", script_of("whisper"))
    assert [text for _, text in logged] == ["hello there world"] * 4
    assert "Logged replies: 4\n" in (result / "TEST01/verify_accuracy.txt").read_text()

    # Other replies pass only if they score the same.
    for words, errors in ((["uh hello", " there world"], 0), (["hello", " world"], 1)):
        shutil.rmtree("tree-runs/box/whisper/Offline/TEST01")
        server.transcript = lambda form, words=words: chat_stream(words)
        assert submit(send, "--benchmark whisper").status == errors
        assert "TEST FAIL" in (result / "TEST01/verify_accuracy.txt").read_text()
        assert len(errors_in_tree()) == errors
    monkeypatch.setattr("submission_checker.repeat.is_as_fast", lambda own, usual: False)
    assert any("samples/s" in found for found in errors_in_tree())


def catalogue(reference):
    content = [{"type": "image_url", "image_url": {"url": as_url(png(1))}}]
    row = {"messages": [{"role": "user", "content": content}], "reference": reference}
    return write([row] * 4, "data/catalogue.jsonl")


@slow
def test_qwen3_vl_is_submitted_by_its_whole_latency(send, server, small):
    server.model = "Qwen/Qwen3-VL-235B-A22B-Instruct"
    catalogue("Home > Lamps > Desk")

    outcome = submit(send, "--benchmark qwen3-vl --target-qps 400")

    assert outcome.status == 0, outcome.err + outcome.out
    assert "Queries/s" in outcome.out
    result = Path("tree/closed/Acme/results/box/qwen3-vl-235b-a22b/Server")
    log = (result / "performance/run_1/mlperf_log_summary.txt").read_text()
    assert "target_latency (ns): 12000000000" in log
    logged = read_logged_texts(result / "accuracy/mlperf_log_accuracy.json", script_of("qwen3-vl"))
    assert {text for _, text in logged} == {PRODUCT}
    scores = result / "accuracy/accuracy.txt"
    scores.write_text(scores.read_text().replace('"f1": 0.8', '"f1": 0.7823'))
    assert errors_in_tree() == ["category_f1 = 0.7823"]


def test_a_run_over_the_latency_limit_is_invalid(send):
    Path("mine.toml").write_text(
        'format = 1\nextends = "qwen3-vl"\nscenarios.Server.latency_limit_ms = 0.001\n'
    )
    flags = f"--scenario Server --target-qps 200 --min-queries 4 {QUICK}"
    outcome = send(f"run --benchmark mine.toml --dataset {catalogue('a')} {flags}")
    assert (outcome.status, "p99 latency is" in outcome.reasons) == (1, True)
    assert outcome.result["tokens_per_s"] * outcome.result["duration_s"] == pytest.approx(20)


def test_the_targets_are_mlperfs(tmp_path):
    vision = load_benchmark("qwen3-vl")
    assert vision.accuracy_targets == {"category_f1": 78.2397}
    interactive = vision.for_scenario("Interactive").for_accuracy()
    assert (interactive.accuracy_targets, interactive.samples) == ({"category_f1": 77.9922}, 8000)
    assert load_benchmark("whisper").accuracy_targets == {"word_accuracy": 96.953571}
    (path := tmp_path / "mine.toml").write_text(
        'format = 1\nextends = "whisper"\naccuracy.reference.wer = 9.9\n'
    )
    mine = load_benchmark(str(path))
    assert (mine.accuracy_ceilings, "wer" in mine.accuracy_targets) == ({"wer": 10}, False)
