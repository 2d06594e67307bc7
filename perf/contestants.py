"""Our engine and its peers, behind one interface. All decode greedily, with no prefix cache."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mtp_engine import Completion, Engine, EngineConfig
from mtp_engine.types import Floats
from perf.workload import BENCHMARK, Timing, WorkItem

MODES: dict[str, dict[str, Any]] = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantization": "int8"},
    "w8a8": {"quantization": "w8a8"},
}
"""The cpu runner's options for each arithmetic."""


class SingleStreamContestant(Protocol):
    name: str

    def alone(self, job: WorkItem) -> Timing: ...


class Contestant(SingleStreamContestant, Protocol):
    def together(self, jobs: Sequence[WorkItem]) -> None: ...


class Ours:
    """Our engine. Not told a reply's length, it pays for drafts and steps past the stop."""

    def __init__(self, name: str, **options: Any) -> None:
        self.name, model = name, options.pop("model", BENCHMARK.model)
        self.engine = Engine(model, EngineConfig(runner="cpu", **options))
        self.engine.warm_up()
        self.ends: list[Completion] = []

    def alone(self, job: WorkItem) -> Timing:
        started, first = time.perf_counter(), None
        self.engine.submit(job.prompt, job.params)
        while self.engine.busy:
            if self._step():
                first = first or time.perf_counter()
        self.engine.step()  # wait for what delayed sampling launched past the stop
        assert first is not None
        return Timing(first - started, time.perf_counter() - first, len(self.ends[-1].token_ids))

    def together(self, jobs: Sequence[WorkItem]) -> None:
        for job in jobs:
            self.engine.submit(job.prompt, job.params)
        while self.engine.busy:
            self._step()

    def _step(self) -> bool:
        updates = self.engine.step()
        self.ends += [update.completion for update in updates if update.completion]
        return bool(updates)


class LlamaServer:
    def __init__(self, name: str, port: int, slots: int) -> None:
        self.name, self._port, self._slots = name, port, slots

    def alone(self, job: WorkItem) -> Timing:
        """Time one request by the server's own clock, which leaves out HTTP."""
        timings = self._complete(job)["timings"]
        return Timing(timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000, job.new_tokens)

    def together(self, jobs: Sequence[WorkItem]) -> None:
        with ThreadPoolExecutor(2 * self._slots) as pool:
            list(pool.map(self._complete, jobs))

    def likeliest(self, tokens: list[int], count: int) -> dict[int, float]:
        """Return the logprobs of the likeliest next tokens. The server gives no logits."""
        body = {"prompt": tokens, "n_predict": 1, "n_probs": count, "temperature": 0}
        reply = _ask(self._port, "POST", "/completion", json.dumps(body))
        places = reply.get("completion_probabilities")  # none if the token is part of a character
        return {each["id"]: each["logprob"] for each in places[0]["top_logprobs"]} if places else {}

    def _complete(self, job: WorkItem) -> Any:
        body = {
            "prompt": job.prompt,
            "n_predict": job.new_tokens,
            "ignore_eos": True,
            "cache_prompt": False,
            "samplers": ["top_k"],
            "top_k": 1,
        }
        reply = _ask(self._port, "POST", "/completion", json.dumps(body))
        if reply.get("tokens_predicted") != job.new_tokens:
            raise RuntimeError(f"{self.name} did not generate {job.new_tokens} tokens: {reply}")
        return reply


def _ask(port: int, method: str, path: str, body: str | None = None) -> Any:
    connection = HTTPConnection("127.0.0.1", port, timeout=900)
    try:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        return json.load(connection.getresponse())
    finally:
        connection.close()


@contextmanager
def llama_server(
    program: Path, gguf: Path, tuning: str, slots: int, context: int, threads: int
) -> Iterator[LlamaServer]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = (
        f"--host 127.0.0.1 --port {port} --offline --cache-ram 0 "
        f"-t {threads} {tuning} -np {slots} -c {slots * context}"
    )
    command = [str(program), "-m", str(gguf), *flags.split()]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 120
        while not _is_ready(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"this did not start: {' '.join(command)}")
            time.sleep(0.1)
        yield LlamaServer(f"llama.cpp, {gguf.name} {tuning} -np {slots}", port, slots)
    finally:
        process.kill()
        process.wait()


def _is_ready(port: int) -> bool:
    with suppress(OSError):
        return bool(_ask(port, "GET", "/health").get("status") == "ok")
    return False


class OpenVino:
    """OpenVINO GenAI at its default precision, in a process of its own."""

    def __init__(
        self, environment: Path, model: Path, threads: int, step_tokens: int, drafts: int
    ) -> None:
        lookup = f" and prompt lookup of {drafts}" if drafts else ""
        self.name = f"OpenVINO, {model.name}, {step_tokens} tokens a step{lookup}"
        script = Path(__file__).with_name("openvino_peer.py")
        numbers = map(str, (threads, step_tokens, drafts))
        self._process = subprocess.Popen(
            [environment / "bin/python", "-I", script, model, *numbers],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"DO_NOT_TRACK": "1"},
            text=True,
        )

    def alone(self, job: WorkItem) -> Timing:
        first_token_s, decode_s = self._call("generate", [job[:2]])
        return Timing(first_token_s, decode_s, job.new_tokens)

    def together(self, jobs: Sequence[WorkItem]) -> None:
        self._call("generate", [job[:2] for job in jobs])

    def logits(self, tokens: list[int], outputs: int) -> Floats:
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            self._call("logits", tokens, outputs, file.name)
            return np.asarray(np.load(file.name))

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _call(self, *request: Any) -> Any:
        assert self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise RuntimeError(f"{self.name} has ended")
        return json.loads(reply)


class Transformers:
    def __init__(self, model: str, dtype: str, batch_size: int, threads: int) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(threads)
        self.name = f"transformers, {dtype}, batches of {batch_size}"
        self._batch_size = batch_size
        self._model: Any = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    def alone(self, job: WorkItem) -> Timing:
        started, stamps = time.perf_counter(), self._generate([job])
        return Timing(stamps[0] - started, time.perf_counter() - stamps[0], len(stamps))

    def together(self, jobs: Sequence[WorkItem]) -> None:
        """Run all requests, sorted by prompt length so that batches hold little padding."""
        ordered = sorted(jobs, key=lambda job: len(job.prompt))
        for first in range(0, len(ordered), self._batch_size):
            self._generate(ordered[first : first + self._batch_size])

    def _generate(self, jobs: Sequence[WorkItem]) -> list[float]:
        import torch

        stamps = []

        def stamp(ids: Any, scores: Any) -> Any:
            stamps.append(time.perf_counter())
            return scores

        width, count = max(len(job.prompt) for job in jobs), max(job.new_tokens for job in jobs)
        ids = torch.tensor([[-1] * (width - len(job.prompt)) + job.prompt for job in jobs])
        self._model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            do_sample=False,
            min_new_tokens=count,
            max_new_tokens=count,
            logits_processor=[stamp],
        )
        return stamps
