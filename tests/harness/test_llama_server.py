"""Runs against a real llama-server, which .ci/install-llama-server installs."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERTER = Path(__file__).parents[3] / "shared/tools/to_gguf.py"
ROWS = [
    {"prompt": "What is the capital of France?", "reference": "The capital of France is Paris."},
    {"prompt": "What is the capital of Italy?", "reference": "The capital of Italy is Rome."},
]


@pytest.fixture(scope="module")
def url():
    if not (folder := os.environ.get("LLAMA_SERVER_DIR")):
        is_due = os.environ.get("CI") == "true" and CONVERTER.exists()
        stop = pytest.fail if is_due else pytest.skip
        stop("needs LLAMA_SERVER_DIR, the folder that .ci/install-llama-server prints")
    with socket.create_server(("127.0.0.1", 0)) as sock:
        port = sock.getsockname()[1]
    flags = f"--alias {MODEL} --host 127.0.0.1 --port {port} -c 512 -np 2 -t 1 --offline"
    argv = [Path(folder, "env/bin/llama-server"), "-m", Path(folder, "model.gguf"), *flags.split()]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        yield f"http://127.0.0.1:{port}"
        server.kill()


@pytest.fixture
def run(command, url, tmp_path):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    common = f"run --url {url} --ready-timeout 300 --dataset rows.jsonl --output-dir out"
    return lambda flags: command(*f"{common} {flags}".split(), folder=tmp_path / "out")


def test_offline_and_accuracy(run):
    both = run("--mode both --min-duration 0 --max-new-tokens 12")
    performance, accuracy = (both / "performance").result, (both / "accuracy").result

    assert (both.status, performance["backend"], performance["model"]) == (0, "llamacpp", MODEL)
    assert performance["tokens"] == accuracy["tokens"] == {"input": 74, "output": 16}
    assert accuracy["accuracy"]["rouge1"] == 100
    assert accuracy["warnings"] == performance["warnings"] == []
    assert accuracy["retokenized"] == 0


def test_server_by_chat(run):
    flags = "--scenario Server --target-qps 2 --min-queries 2 --min-duration 0 --api chat"
    outcome = run(f"{flags} --max-new-tokens 4 --ttft-limit-ms 600000 --tpot-limit-ms 600000")

    assert outcome.result["requests"] == {"issued": 2, "completed": 2, "failed": 0}
    assert outcome.reasons.endswith("Raise --min-queries to 459")
    assert outcome.result["tokens"] == {"input": 74, "output": 8}
    assert (outcome.result["retokenized"], outcome.log.errors) == (2, [])
    assert "prefix cache" not in outcome.out


def test_a_context_that_is_too_short_is_found_first(run):
    outcome = run("--max-new-tokens 250")
    assert (outcome.status, "context length of 287" in outcome.err) == (2, True)
