"""Images and audio on a real `transformers serve`, with SmolVLM and Whisper."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import jiwer
import psutil
import pytest
from huggingface_hub import hf_hub_download, list_repo_files

import loadgen_harness as lh
from accuracy.text.transcripts import normalizer

DATA = Path(__file__).parents[3] / "shared/data"

pytestmark = pytest.mark.skipif(
    not (os.environ.get("REAL_SERVERS_DIR") and DATA.exists()),
    reason="slow, so it runs with the other real servers; needs REAL_SERVERS_DIR and ../shared",
)


@contextmanager
def serving(model):
    with socket.create_server(("127.0.0.1", 0)) as sock:
        port = sock.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --device cpu --dtype float32"
    program = Path(sys.executable).with_name("transformers")
    with subprocess.Popen([program, "serve", model, *flags.split()]) as server:
        try:
            yield {"url": f"http://127.0.0.1:{port}", "model": model, "ready_timeout": 600}
        finally:
            for process in (*psutil.Process(server.pid).children(recursive=True), server):
                process.kill()


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_whisper_transcribes_librispeech(tmp_path):
    data = DATA / "librispeech/manifest.jsonl"
    with serving("openai/whisper-tiny") as server:
        result = lh.run(dataset=str(data), mode="accuracy", output_dir=tmp_path / "out", **server)

    rows, normalize = lines(data), normalizer()
    replies = sorted(lines(result.folder / "requests.jsonl"), key=lambda reply: reply["sample"])
    said, heard = ([normalize(each["text"]) for each in texts] for texts in (rows, replies))
    assert result.status == "valid"
    assert result.accuracy["wer"] == pytest.approx(100 * jiwer.wer(said, heard))
    assert result.accuracy["wer"] < 15
    seconds = sum(row["duration"] for row in rows)
    assert result.audio_s_per_s * result.duration_s == pytest.approx(seconds, rel=0.01)


def test_smolvlm_sees_the_images(tmp_path):
    # It would enlarge each picture to 13 tiles, which take a minute on a CPU.
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    (model := tmp_path / "SmolVLM-256M-Instruct").mkdir()
    for file in list_repo_files(name):
        if file.endswith((".json", ".txt", ".safetensors")) and "/" not in file:
            (model / file).symlink_to(hf_hub_download(name, file))
    config = json.loads((path := model / "preprocessor_config.json").read_text())
    path.unlink()
    path.write_text(json.dumps(config | {"do_image_splitting": False}))
    data = {"dataset": str(DATA / "nlvr/dev.jsonl"), "prompt_column": "sentence", "samples": 2}

    with serving(str(model)) as server:
        pictures = lh.run(
            **data, **server, mode="accuracy", max_new_tokens=4, output_dir=tmp_path / "run"
        )
        synthetic = lh.bench(
            **server,
            input_len=16,
            output_len=2,
            images=1,
            requests=1,
            output_dir=tmp_path / "bench",
        )

    assert (pictures.status, synthetic.status) == ("valid", "valid")
    replies = lines(pictures.folder / "requests.jsonl")
    assert [reply["input_tokens"] > 64 and bool(reply["text"]) for reply in replies] == [True] * 2
    assert synthetic.tokens.input > 64 + 8  # A tile is 64 tokens.
