"""A stand-in for vLLM with known timing, for the tests and perf/. It prints its URL.

Token i of a reply is due --ttft-ms + i * --tpot-ms after the request gets a slot. These deadlines
are absolute, so one late token delays no other. No token is sent early.

--tokens-per-chunk N sends N tokens at a time, as a server that speculates does. --stall-ms delays
the second half of every reply. --times FILE gets a JSON line just after each reply has ended:

    {"session": its X-Session-ID or null, "arrived_at": T, "chunks": [[T, tokens], ...]}

Each T is by `time.monotonic`: when the request came, and when each chunk was really written.

--slow-start-s and --drift stretch a whole reply, by how long its run has lasted. They tell runs
apart by what comes before the last `-` of X-Session-ID.
"""

import argparse
import asyncio
import itertools
import json
import os
import resource
import socket
import struct
import sys
from collections import deque
from contextlib import suppress
from time import monotonic, time

import httptools
import msgspec
import uvloop

MODEL = "paced"
SO_TIMESTAMPNS = 35
TOKEN_ID, TOKEN_TEXT = 260, " the"
"""Every reply repeats this token of the default benchmark's model."""
PAGES = {
    "/v1/models": {"object": "list", "data": [{"id": MODEL, "owned_by": "vllm"}]},
    "/health": {},
}
ERROR = {"error": {"message": "injected fault"}}
FAULTS = {
    "http500": "answer 500",
    "http429": "answer 429, and ask for a retry in 1 s",
    "empty": "send [DONE] alone",
    "drop": "close the connection mid-reply",
    "truncate": "end the body mid-reply",
    "error-event": "send an error event mid-reply",
    "garbage": "send an event that is not JSON mid-reply",
    "stall": "stop sending mid-reply",
    "role-first": "send an event with no token at once, which is valid",
    "split": "send each event in two HTTP chunks, with a comment and CRLF, which is valid",
}
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
END = b"0\r\n\r\n"


def page(status, value, headers=""):
    body = json.dumps(value)
    headers += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
    return f"HTTP/1.1 {status} -\r\n{headers}\r\n{body}".encode()


def http_chunk(text):
    return f"{len(text):x}\r\n{text}\r\n".encode()


def event(data, split=False):
    if split:
        return http_chunk(f": ping\r\ndata: {data[:3]}") + http_chunk(f"{data[3:]}\r\n\r\n")
    return http_chunk(f"data: {data}\n\n")


def schedule(request, fault, options):
    """Yield the pieces of a response, as (seconds after the start, bytes, number of tokens)."""
    if fault in ("http500", "http429"):
        yield 0, page(fault[4:], ERROR, "retry-after: 1\r\n" if fault == "http429" else ""), 0
        return
    is_chat = "messages" in request
    kind = "chat.completion.chunk" if is_chat else "text_completion"
    limit = request.get("max_completion_tokens") or request.get("max_tokens")
    total = min(options.tokens, limit or options.tokens)

    def encode(**fields):
        head = {"id": "0", "object": kind, "created": 0, "model": MODEL}
        return event(json.dumps(head | fields), split=fault == "split")

    def tokens(count, finish_reason=None):
        text = TOKEN_TEXT * count
        choice = {"delta": {"role": "assistant", "content": text}} if is_chat else {"text": text}
        if request.get("return_token_ids"):
            choice["token_ids"] = [TOKEN_ID] * count
        return encode(choices=[{"index": 0, **choice, "finish_reason": finish_reason}])

    def due(count):
        stall_ms = options.stall_ms if count > max(total // 2, 1) else 0
        return (options.ttft_ms + (count - 1) * options.tpot_ms + stall_ms) / 1000

    done = event("[DONE]") + END
    yield 0, STREAM_HEAD + {"role-first": tokens(0), "empty": done}.get(fault, b""), 0
    if fault == "empty":
        return
    endings = {
        "drop": None,
        "truncate": END,
        "error-event": encode(**ERROR) + done,
        "garbage": event("<html>") + done,
        "stall": b"",
    }
    sent, full_chunk = 0, tokens(options.tokens_per_chunk)
    for count in range(1, total // 2 if fault in endings else total, options.tokens_per_chunk):
        yield due(count), full_chunk if sent else tokens(1), count - sent
        sent = count
    if fault in endings:
        yield due(sent + 1), endings[fault], 0
        return
    last = tokens(total - sent, "length" if total == limit else "stop")
    if (request.get("stream_options") or {}).get("include_usage"):
        prompt = request.get("prompt") or str([each["content"] for each in request["messages"]])
        length = len(prompt.split() if isinstance(prompt, str) else prompt)
        usage = {"prompt_tokens": length, "completion_tokens": total}
        last += encode(choices=[], usage=usage | {"total_tokens": length + total})
    yield due(total), last + done, total - sent


class Pacer:
    def __init__(self, options):
        self._options, self._numbers = options, itertools.count(1)
        self._slots = asyncio.Semaphore(options.slots or 2**62)
        self._freed_at = deque([0.0] * options.slots)
        self._runs = {}

    def _stretch(self, session, start):
        age_s = start - self._runs.setdefault((session or "").rpartition("-")[0], start)
        return 1 + (age_s < self._options.slow_start_s) + self._options.drift * age_s

    async def answer(self, request, session, arrived_at, transport):
        options, chunks = self._options, []
        fault = None if next(self._numbers) % options.fault_every else options.fault
        if options.log:
            print(json.dumps(request), file=options.log, flush=True)
        async with self._slots:
            # A slot is free from its last deadline, so that late timers cost no capacity.
            start = deadline = max(arrived_at, self._freed_at.popleft() if options.slots else 0)
            stretch = self._stretch(session, start)
            try:
                for after_s, data, tokens in schedule(request, fault, options):
                    deadline = start + stretch * after_s
                    while (left := deadline - monotonic()) > 0:
                        await asyncio.sleep(max(left, 0.001))  # uvloop's timers can fire early
                    if data is None or transport.is_closing():
                        return transport.abort()
                    if tokens:
                        chunks.append((monotonic(), tokens))
                    transport.write(data)
            finally:
                if options.times:
                    row = {"session": session, "arrived_at": arrived_at, "chunks": chunks}
                    print(msgspec.json.encode(row).decode(), file=options.times, flush=True)
                if options.slots:
                    self._freed_at.append(min(deadline, monotonic()))


class PacedConnection(asyncio.Protocol):
    def __init__(self, pacer, is_timed):
        self._pacer, self._task, self._socket = pacer, None, None
        self._is_timed, self._parser = is_timed, httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self._transport = transport
        if self._is_timed:
            self._socket = socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno()))
            asyncio.get_running_loop().add_reader(self._socket.fileno(), self._read_with_time)
            asyncio.get_running_loop().call_soon(transport.pause_reading)

    def data_received(self, data, age_s=0.0):
        self._read_at = monotonic() - age_s
        self._parser.feed_data(data)

    def _read_with_time(self):
        """Take a request's time from the kernel, so that our lag is not the client's error."""
        try:
            data, stamps, _, _ = self._socket.recvmsg(2**16, 64, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        if not data:
            return self._transport.abort()
        seconds, nanoseconds = struct.unpack("ll", stamps[0][2]) if stamps else (time(), 0)
        return self.data_received(data, time() - seconds - nanoseconds / 1e9)

    def connection_lost(self, error):
        if self._socket:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()
        if self._task:
            self._task.cancel()

    def on_message_begin(self):
        self._path = self._body = b""
        self._session = None

    def on_header(self, name, value):
        if name.lower() == b"x-session-id":
            self._session = value.decode()

    def on_url(self, part):
        self._path += part

    def on_body(self, part):
        self._body += part

    def on_message_complete(self):
        path, now = self._path.decode(), self._read_at
        if path in ("/v1/completions", "/v1/chat/completions"):
            answer = self._pacer.answer(json.loads(self._body), self._session, now, self._transport)
            self._task = asyncio.create_task(answer)
        else:
            self._transport.write(page(200, PAGES[path]) if path in PAGES else page(404, {}))


async def serve(options):
    pacer, is_timed = Pacer(options), options.times and sys.platform == "linux"
    server = await asyncio.get_running_loop().create_server(
        lambda: PacedConnection(pacer, is_timed), "127.0.0.1", options.port, backlog=4096
    )
    if is_timed:  # Each connection inherits it.
        server.sockets[0].setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--port", type=int, default=0, help="by default, a free one")
    add("--ttft-ms", type=float, default=100)
    add("--tpot-ms", type=float, default=10)
    add("--tokens", type=int, default=50, help="in a reply, unless the request asks for fewer")
    add("--tokens-per-chunk", type=int, default=1, help="the first token is always sent alone")
    add("--stall-ms", type=float, default=0, help="a pause in the middle of every reply")
    add("--slow-start-s", type=float, default=0, help="for this long, replies take twice the time")
    add("--drift", type=float, default=0, help="the share by which replies slow down each second")
    add("--slots", type=int, default=0, help="requests that run at once; by default, all")
    add("--fault", choices=FAULTS, help="; ".join(map(": ".join, FAULTS.items())))
    add("--fault-every", type=int, default=1, metavar="N", help="apply it to every Nth request")
    add("--log", type=argparse.FileType("w"), help="gets each request's body, as JSONL")
    add("--times", type=argparse.FileType("w"), help="gets each reply's real times, as JSONL")
    with suppress(ValueError, OSError):  # Each stream takes a file descriptor.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(serve(parser.parse_args()))


if __name__ == "__main__":
    main()
