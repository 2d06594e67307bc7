"""How much later a request leaves with an image than without, by the clock of a loopback server."""

import argparse
import asyncio
import multiprocessing
import os
import socket
import time
from multiprocessing.connection import Connection
from statistics import median

import uvloop

from backends import BackendOptions, Request
from backends.http.server import ServerBackend
from harness.results.metrics import percentile
from loadgen_harness.media import data_url, store, with_images

_REPLY = b'{"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}]}'
_WARM_UP = 10


def serve(listener: socket.socket, times: Connection) -> None:
    """Answer one connection at a time, and report when each POST's first and last bytes came."""
    buffer = bytearray(2**20)
    while True:
        with listener.accept()[0] as peer:
            while start := peer.recv(4096):
                first_at = time.monotonic()
                head, _, body = start.partition(b"\r\n\r\n")
                left = int(head.partition(b"content-length: ")[2] or 0) - len(body)
                while left > 0:
                    left -= peer.recv_into(buffer) or left
                if head.startswith(b"POST"):
                    times.send((first_at, time.monotonic()))
                peer.sendall(
                    b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n"
                    b"content-length: %d\r\n\r\n%b" % (len(_REPLY), _REPLY)
                )


async def measure(url: str, times: Connection, size: int, count: int) -> None:
    backend = ServerBackend(BackendOptions(urls=[url], model="m", api="chat"), dialect="openai")
    await backend.start()
    text = {"role": "user", "content": "Describe it."}
    images = [store(data_url(os.urandom(size), "image/png"), "", "image/png") for _ in range(count)]
    delays: dict[str, list[tuple[float, float]]] = {"Text": [], f"{size / 1e6:g} MB image": []}
    for image in images[:_WARM_UP] + images:
        for rows, message in zip(delays.values(), (text, with_images(text, [image])), strict=True):
            due = time.monotonic()
            request = Request(input_ids=(), max_new_tokens=1, messages=[message])
            async for _ in backend.generate(request):
                pass
            first_at, last_at = times.recv()
            rows.append((1000 * (first_at - due), 1000 * (last_at - due)))
    await backend.close()
    print("| Request | First byte, p50 ms | p99 | Last byte, p50 ms | p99 |\n|---|---|---|---|---|")
    for name, rows in delays.items():
        columns = map(sorted, zip(*rows[-count:], strict=True))
        cells = (f"{median(ms):.2f} | {percentile(ms, 0.99):.2f}" for ms in columns)
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.images", description=__doc__)
    parser.add_argument("--bytes", type=int, default=2_000_000, help="the size of each image")
    parser.add_argument("--requests", type=int, default=200, help="of each kind")
    args = parser.parse_args()
    ours, theirs = multiprocessing.Pipe()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.Process(target=serve, args=(listener, theirs), daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            runner.run(measure(url, ours, args.bytes, args.requests))


if __name__ == "__main__":
    main()
