"""A stand-in for a vision and speech server on loopback, and small files to send to it."""

import io
import json
import threading
import wave
from contextlib import contextmanager
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PRODUCT = json.dumps({"category": "Home > Lamps", "brand": "x", "is_secondhand": False})
WORDS = ["", " Hello", " there,", " wor", "ld."]
USAGE = {"prompt_tokens": 77, "completion_tokens": 5}


def png(number, size=40):
    return b"\x89PNG\r\n\x1a\n" + bytes([number]) * size


def wav(seconds):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(int(16000 * seconds)))
    return file.getvalue()


def _events(*events):
    return "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events)


def chat_stream(pieces):
    deltas = ({"choices": [{"delta": {"content": piece}}]} for piece in pieces)
    end = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
    return _events(*deltas, end, {"choices": [], "usage": USAGE}, "[DONE]")


TRANSCRIPTS = {
    "vllm": chat_stream(WORDS),
    "openai": _events(
        *({"type": "transcript.text.delta", "delta": word} for word in WORDS),
        {"text": "".join(WORDS), "usage": {"input_tokens": 77, "output_tokens": 5}},
    ),
    "transformers": _events(*WORDS),
    "whole": json.dumps({"text": "".join(WORDS), "usage": {"type": "duration", "seconds": 1}}),
}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        server.fetched.append(self.path)
        if self.path == "/v1/models":
            return self._send(
                json.dumps({"data": [{"id": server.model, "owned_by": server.owner}]})
            )
        file = server.files.get(self.path)
        self._send(file or "{}", 200 if file else 404)

    def do_POST(self):
        server, kind = self.server, self.headers["content-type"]
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/v1/audio/transcriptions":
            parts = message_from_bytes(
                f"Content-Type: {kind}\r\n\r\n".encode() + body
            ).get_payload()
            form = {
                part.get_param("name", header="content-disposition"): part.get_payload(decode=True)
                for part in parts
            }
            server.bodies.append(form)
            self._send(server.transcript(form))
        elif self.path == "/v1/chat/completions":
            server.bodies.append(json.loads(body))
            self._send(chat_stream([PRODUCT[:9], PRODUCT[9:]]))
        else:
            self._send("{}", 404)

    def _send(self, body, status=200):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        self.send_header("content-type", "application/json" if body[:1] == b"{" else "text/plain")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextmanager
def media_server():
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.model, server.owner = "stand-in", "vllm"
        server.bodies, server.fetched, server.files = [], [], {}
        server.transcript = lambda form: TRANSCRIPTS["vllm"]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
