"""Starting, draining and dying."""

import json
import socket
import subprocess
import sys
from contextlib import closing

import openai
import pytest

from perf.served import wait_for
from tests.harness.conftest import is_running
from tests.mtp_engine.server.serving import BATCH, ENDLESS, LONG, Server


def test_sigterm_lets_open_requests_end_and_turns_new_ones_away(servers):
    server = servers.take("plain")
    blocker = server.create(stream=True, n=BATCH, **LONG)
    with closing(server.send(LONG | {"max_tokens": 5})) as queued:
        server.wait_for_load(running=BATCH, waiting=1)
        for process in (server.process, server.engine):  # As a service manager does.
            process.terminate()
        wait_for(lambda: server.fetch("/health")[0] == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.create(prompt="Hi")
        blocker.close()
        assert json.load(queued.getresponse())["usage"]["completion_tokens"] == 5
    assert server.process.wait(120) == 0
    assert not is_running(server.engine)
    assert "Traceback" not in server.log


def test_a_stream_that_outlasts_the_drain_gets_an_error(servers):
    server = servers.take("tiny")
    stream = server.create(stream=True, **ENDLESS)
    server.process.terminate()
    with pytest.raises(openai.APIError, match="shut down before the reply was complete"):
        list(stream)
    assert server.process.wait(120) == 0


def test_when_the_engine_dies_everyone_is_told(servers):
    server = servers.take("fast")
    stream = server.create(stream=True, **LONG)
    with closing(server.send(LONG)) as whole:
        server.wait_for_load(running=2)
        server.engine.kill()
        with pytest.raises(openai.APIError, match=r"engine's process ended \(Killed"):
            list(stream)
        assert whole.getresponse().status == 500
    assert server.fetch("/health")[0] == 503
    with pytest.raises(openai.InternalServerError, match="the engine has failed"):
        server.create(prompt="Hi")
    assert server.load() == (0, 0, 0)
    server.process.terminate()
    assert server.process.wait(120) == 1


def test_the_engine_does_not_outlive_a_killed_server(tiny_model):
    server = Server(model=tiny_model)
    [engine] = wait_for(server.process.children)
    server.__exit__()
    assert wait_for(lambda: not is_running(engine))


def start(*flags):
    command = [sys.executable, "-m", "mtp_engine", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    return done.stderr


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Change --host or --port" in start("--port", taken.getsockname()[1])


def test_a_folder_that_is_no_model(tmp_path):
    assert "config.json" in start("--port", 0, "--model", tmp_path)


def test_an_empty_key_does_not_pass_for_none():
    assert "--api-key: is empty" in start("--port", 0, "--api-key", "")
