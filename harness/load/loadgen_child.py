"""The process that holds LoadGen for one run, and only relays to and from the harness.

LoadGen cannot be aborted, misbehaves on a second run and can segfault, so it gets a process that
the harness can kill. Standard output carries the queries and standard input the replies.
"""

import ctypes
import json
import os
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from typing import Any, BinaryIO

import mlperf_loadgen as lg

QUERY = struct.Struct("<dQQ")
"""Monotonic time of the issue call, response id, sample index."""
REPLY = struct.Struct("<?QII")
"""Whether the reply is complete, response id, token count, size of the data that follows."""


def relay_replies(replies: BinaryIO) -> None:
    try:
        while len(header := replies.read(REPLY.size)) == REPLY.size:
            complete, response_id, count, size = REPLY.unpack(header)
            data = ctypes.create_string_buffer(replies.read(size), size)
            response = lg.QuerySampleResponse(response_id, ctypes.addressof(data), size, count)
            (lg.QuerySamplesComplete if complete else lg.FirstTokenComplete)([response])
    except Exception:
        traceback.print_exc()
    # The pipe closes when the harness dies, and LoadGen would wait for its replies for ever.
    os._exit(1)


def make_settings(job: dict[str, Any]) -> Any:
    settings = lg.TestSettings()
    settings.scenario = getattr(lg.TestScenario, job["scenario"])
    settings.mode = getattr(lg.TestMode, job["mode"])
    for name, value in job["settings"].items():
        setattr(settings, name, value)
    return settings


def run(job: dict[str, Any], folder: bytes, queries: BinaryIO) -> None:
    def issue(ids: Sequence[int], indices: Sequence[int]) -> None:
        now = time.monotonic()
        queries.write(b"".join(QUERY.pack(now, *pair) for pair in zip(ids, indices, strict=True)))
        queries.flush()

    logs = lg.LogSettings()
    logs.log_output.outdir = folder
    logs.log_output.copy_summary_to_stdout = False
    logs.enable_trace = False
    sut = lg.ConstructFastSUT(issue, lambda: None)
    qsl = lg.ConstructQSL(job["total_samples"], job["loaded_samples"], len, len)
    # With no name, LoadGen reads no audit.config, not even one in the working folder.
    audit_config = os.fsencode(job["audit_config"])
    lg.StartTestWithLogSettings(sut, qsl, make_settings(job), logs, audit_config)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # An exception in the issue callback segfaults LoadGen: die quietly on a broken pipe instead.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    queries = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=relay_replies, args=[os.fdopen(0, "rb")], daemon=True).start()
    job, folder = sys.argv[1:]
    run(json.loads(job), os.fsencode(folder), queries)
    os._exit(0)  # A normal exit would contend with the relay thread for its pipe.


if __name__ == "__main__":
    main()
