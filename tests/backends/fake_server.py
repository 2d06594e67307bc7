"""An HTTP server on loopback whose every response a test decides."""

import json
import socketserver
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

SHARED = Path(__file__).parents[3] / "shared"


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    body: dict | None


def page(value, status=200, headers=""):
    body = (value if isinstance(value, str) else json.dumps(value)).encode()
    return f"HTTP/1.1 {status} X\r\n{headers}content-length: {len(body)}\r\n\r\n".encode() + body


def sse(*events):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    return page(body, headers="content-type: text/event-stream\r\n")


def completion(ids, finish="stop", usage=None, **more):
    events = [{"choices": [{"token_ids": [token]}]} for token in ids]
    last = {"choices": [{"finish_reason": finish}], "usage": usage, **more}
    return sse(*events, last)


def models(owner, name="m", **card):
    return page({"data": [{"id": name, "owned_by": owner, **card}]})


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            while line := self.rfile.readline():
                method, path, _ = line.decode().split()
                lines = iter(lambda: self.rfile.readline().decode().strip(), "")
                headers = dict(header.split(": ", 1) for header in lines)
                body = self.rfile.read(int(headers.get("content-length", 0)))
                seen = Seen(method, path, headers, json.loads(body) if body else None)
                self.server.seen.append(seen)
                answer = self.server.routes.get(path, page("no such page", 404))
                answer = answer(seen) if callable(answer) else answer
                if answer is None:
                    return
                for piece in [answer] if isinstance(answer, bytes) else answer:
                    self.wfile.write(piece)
                if self.server.hangs_up:
                    return


class FakeServer(socketserver.ThreadingTCPServer):
    """A route is a response, or a function that makes one or yields its pieces. None hangs up."""

    daemon_threads = True
    request_queue_size = 128
    hangs_up = False

    def bodies(self, path="/v1/completions"):
        return [seen.body for seen in self.seen if seen.path == path]


@contextmanager
def serving(routes, tls=None):
    with FakeServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.routes, server.seen = routes, []
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
