"""The engine's own process, so that HTTP never waits for it and its crash can be reported.

It is sent (model, config), the tokenizer, and then (key, job) to start a job or (key, None) to
cancel one. It answers with `Ready` and then `StepReport`s, or with the reason why it cannot go on.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any

from tokenizers import Tokenizer

from loadgen_harness import processes
from mtp_engine.engine import Engine
from mtp_engine.server.messages import GenerationJob, Piece, Ready, StepReport
from mtp_engine.server.text import ReplyText
from mtp_engine.types import ModelError, Update

_STATS_INTERVAL_S = 0.25
"""How often to send stats when there are no tokens. Waking the server takes a kernel's core."""


@dataclass(slots=True)
class _Choice:
    key: int
    interval: int
    text: ReplyText
    held: Piece
    sent: int = 0

    def advance(self, update: Update) -> Piece | None:
        piece = self.held
        piece.token_ids += update.token_ids
        piece.logprobs += update.logprobs or ()
        if self.sent and not update.completion and len(piece.token_ids) < self.interval:
            return None
        piece.text = self.text.take(is_last=bool(update.completion))
        piece.offsets = self.text.offsets[self.sent : self.sent + len(piece.logprobs)]
        piece.end = update.completion and replace(update.completion, logprobs=None)
        self.held = Piece(piece.index)
        self.sent += len(piece.token_ids)
        return piece


class _Loop:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, server: socket.socket) -> None:
        self._engine, self._tokenizer, self._server = engine, tokenizer, server
        self._choices: dict[int, _Choice] = {}
        self._jobs: dict[int, set[int]] = {}
        self._reported_at = 0.0

    def run(self, inbox: SimpleQueue[Any]) -> None:
        while True:
            for _ in range(inbox.qsize() or not self._engine.busy):
                key, job = inbox.get()
                if job is None:
                    self._cancel(key)
                else:
                    self._start(key, job)
            if self._engine.busy:
                self._step()

    def _start(self, key: int, job: GenerationJob) -> None:
        request_ids = self._jobs[key] = set()
        for index in range(job.choices):
            prompt, params = job.prompts[index // job.n], job.params
            if params.seed is not None:
                params = replace(params, seed=params.seed + index % job.n)
            try:
                text = ReplyText(self._tokenizer, job.text, prompt, params.min_new_tokens)
                request_id = self._engine.submit(prompt, params, stop_when=text.add)
            except ValueError as error:
                self._cancel(key)
                for request_id in self._jobs.pop(key):
                    del self._choices[request_id]
                return self._report([(key, str(error))])
            request_ids.add(request_id)
            self._choices[request_id] = _Choice(key, job.interval, text, Piece(index))

    def _cancel(self, key: int) -> None:
        for request_id in self._jobs.get(key, ()):
            self._engine.cancel(request_id)

    def _step(self) -> None:
        pieces: list[tuple[int, Piece | str]] = []
        for update in self._engine.step():
            if not (choice := self._choices.get(update.request_id)):
                continue
            if piece := choice.advance(update):
                pieces.append((choice.key, piece))
            if update.completion:
                del self._choices[update.request_id]
                self._jobs[choice.key].remove(update.request_id)
                if not self._jobs[choice.key]:
                    del self._jobs[choice.key]
        if pieces or time.monotonic() - self._reported_at > _STATS_INTERVAL_S:
            self._report(pieces)

    def _report(self, pieces: list[tuple[int, Piece | str]]) -> None:
        self._reported_at = time.monotonic()
        self._server.sendall(processes.encode(StepReport(self._engine.stats, pieces)))


def _receive(server: socket.socket, inbox: SimpleQueue[Any]) -> None:
    """Fill the inbox. End the process at once when the server exits, for whatever reason."""
    try:
        with server.makefile("rb") as stream:
            while True:
                inbox.put(processes.read(stream))
    finally:
        os._exit(0)


def main(descriptor: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager sends it to every process.
    server = socket.socket(fileno=descriptor)
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive, args=(server, inbox), daemon=True).start()
    with contextlib.suppress(ConnectionError):
        try:
            engine = Engine(*inbox.get())
            engine.warm_up()
            loop = _Loop(engine, inbox.get(), server)
            facts = engine.context_length, engine.speculative_steps, engine.deviations
            server.sendall(processes.encode(Ready(engine.config, *facts, engine.warnings)))
            loop.run(inbox)
        except (ModelError, ValueError) as error:
            server.sendall(processes.encode(str(error)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
