"""Bad requests, limits and bad clients. The model is tiny, since its text does not matter."""

import asyncio
import json
import socket
from contextlib import ExitStack, closing

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtp_engine.server.routes import MAX_BODY_BYTES
from mtp_engine.server.schema import ChatBody, CompletionBody
from perf.served import wait_for
from perf.soak import Soak
from tests.mtp_engine.server.serving import BATCH, ENDLESS, QUEUE, user

TOOL = {"type": "function", "function": {"name": "f"}}
ROUTES = {"/v1/completions": {"prompt": "Hi"}, "/v1/chat/completions": {"messages": user("Hi")}}


@pytest.fixture(scope="module")
def shared(servers):
    return servers.borrow("tiny")


@pytest.fixture
def server(shared):
    """Whatever a test does, the server ends up well, quiet and with an empty cache."""
    yield shared
    wait_for(lambda: shared.load() == (0, 0, 0))
    assert shared.fetch("/health")[0] == 200
    assert "Traceback" not in shared.log


def error_of(response, status):
    error = json.loads(response[1])["error"]
    assert (response[0], sorted(error)) == (status, ["code", "message", "param", "type"])
    return error


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"return_hidden_states": True}, "return_hidden_states", "--enable-return-hidden-states"),
        ({"presence_penalty": 2.5}, "presence_penalty", "from -2 to 2"),
        ({"repetition_penalty": 0}, "repetition_penalty", "from 0.01 to 100"),
        ({"logit_bias": {"5": 1}}, "logit_bias", "not supported"),
        ({"echo": True}, "echo", "set it to false"),
        ({"response_format": {"type": "json_object"}}, "response_format", "not supported"),
        ({"guided_regex": "a+"}, "guided_regex", "not supported"),
        ({"n": 129}, "n", "128"),
        ({"prompt": ["a"] * 33, "n": 2}, "n", f"limit is {BATCH + QUEUE}"),
        ({"max_tokens": 0}, "max_tokens", ">= 1"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens", "above max_tokens"),
        ({"temperature": -1}, "temperature", "0 or more"),
        ({"top_p": 1.5}, "top_p", "at most 1"),
        ({"seed": 10**4300 - 1, "n": 2, "temperature": 1}, "seed", "<="),
        ({"stop": [""]}, "stop", "length"),
        ({"logprobs": 21}, "logprobs", "20"),
        ({"prompt": ""}, None, "empty"),
        ({"prompt": [5, "a"]}, "prompt", "must be"),
        ({"prompt": [-1]}, "prompt", "no token id"),
        ({"prompt": [[5], [50_000]], "stream": True}, None, "token 50000"),
        ({"stop_token_ids": [50_000]}, None, "stop_token_ids has token 50000"),
        ({"prompt": [5] * 7, "max_tokens": 2**17}, "prompt", "7 prompt tokens and 131072 new"),
        ({"prompt": [5] * 2**17}, "prompt", "context length of 131072"),
        ({"messages": []}, "messages", "length"),
        ({"messages": user([{"type": "image_url"}])}, "messages", "image_url"),
        ({"messages": [user("a")[0] | {"reasoning_content": "b"}]}, "messages", "reasoning"),
        ({"messages": user("a"), "top_logprobs": 2}, "top_logprobs", "logprobs: true"),
        ({"messages": user("a"), "tools": [{"type": "function"}]}, "tools", "$.tools[0]"),
        ({"messages": user("a"), "tools": [TOOL]}, "tools", "not supported by this model"),
        ({"messages": [{"role": "assistant", "tool_calls": [TOOL]}]}, "messages", "omits them"),
        ({"messages": user(None)}, "messages", "needs content"),
        ({"messages": user("a"), "tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"messages": user("a"), "tool_choice": TOOL}, "tool_choice", "not in tools"),
    ],
)
def test_a_refusal_names_the_field_and_the_reason(server, fields, param, words):
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    error = error_of(server.fetch(path, json.dumps(ROUTES[path] | fields)), 400)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert words in error["message"]


def test_the_client_raises_its_own_errors(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.create(messages=user("Hi"), max_tokens=2**17, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match="`another` is not served"):
        server.client.completions.create(model="another", prompt="Hi")
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


def test_fields_that_change_nothing_are_let_through(server):
    harmless = {"presence_penalty": 0, "best_of": 1, "user": "me", "suffix": None, "top_k": -1}
    harmless |= {"prompt_cache_retention": "24h", "prompt_cache_options": {"ttl": "30m"}}
    assert server.one(prompt="Hi", **harmless) == server.one(prompt="Hi")


def test_an_assistants_null_content_is_an_empty_one(server):
    null, empty = (
        server.one(messages=[{"role": "assistant", "content": content}, *user("a")], max_tokens=3)
        for content in (None, "")
    )
    assert null == empty


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"{}", b"\xff\xfe", b'{"prompt": "\\ud800"}', b"[" * 10**5], ids=len
)
def test_a_body_that_is_no_request(server, body):
    for path in ROUTES:
        assert error_of(server.fetch(path, body), 400)["message"]


ODD = st.sampled_from([0, 1, -1, 2, 2**31, 2**63 - 1, 10**400, 1e-320, 1e308, 0.5, "", "a\0", True])
VALUES = st.recursive(ODD, lambda inner: st.lists(inner, max_size=2), max_leaves=3)
NAMES = sorted({*ChatBody.__struct_fields__, *CompletionBody.__struct_fields__} - {"model"})


@settings(max_examples=250, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(ROUTES)), st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=2))
def test_no_value_of_any_field_does_harm(shared, path, fields):
    body = ROUTES[path] | {"max_tokens": 2} | fields
    status, page = shared.fetch(path, json.dumps(body))
    assert status in (200, 400)
    assert ('"error"' in page) == (status == 400)


def test_an_unknown_route_or_method(server):
    assert "/v1/embeddings" in error_of(server.fetch("/v1/embeddings", b"{}"), 404)["message"]
    assert "GET" in error_of(server.fetch("/v1/completions"), 405)["message"]


def test_a_large_body_is_refused_before_it_is_sent(server):
    headers = server.headers | {"Content-Length": MAX_BODY_BYTES + 1}
    error = error_of(server.fetch("/v1/completions", b"", headers), 413)
    assert str(MAX_BODY_BYTES) in error["message"]
    chunks = (b" " * 2**16 for _ in range(MAX_BODY_BYTES // 2**16 + 1))
    assert error_of(server.fetch("/v1/completions", chunks), 413) == error


def test_broken_http_and_half_a_body(server):
    with closing(server.connect()) as connection:
        connection.send(b"\x16\x03\x01 not HTTP\r\n\r\n")
        assert b" 400 " in connection.sock.recv(100)
    with closing(server.connect()) as connection:
        connection.request("POST", "/v1/completions", b"{", server.headers | {"Content-Length": 9})
        assert server.one(prompt="Hi")["finish_reason"]
    packed = server.headers | {"Content-Encoding": "gzip"}
    assert server.fetch("/v1/completions", b"not gzip", packed)[0] == 400


@pytest.mark.parametrize("given", [None, "Bearer", "Bearer sesam", "Basic sesame", "Bearer é"])
def test_the_key_guards_every_route_but_health(server, given):
    headers = {"Authorization": given} if given else {}
    for path in (*ROUTES, "/v1/models", "/v1/models/a", "/metrics", "/server_info", "/other"):
        body = json.dumps(ROUTES[path]) if path in ROUTES else None
        assert error_of(server.fetch(path, body, headers), 401)["code"] == "invalid_api_key"
    assert server.fetch("/health", headers=headers)[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gives_429_and_clients_that_leave_free_everything(server, stream):
    with ExitStack() as stack:
        for running, waiting, n in ((BATCH, 0, BATCH), (BATCH, QUEUE, QUEUE)):
            stack.enter_context(closing(server.send(ENDLESS | {"n": n, "stream": stream})))
            server.wait_for_load(running, waiting)
        assert server.load()[2] > 0
        with pytest.raises(openai.RateLimitError, match="--max-queue-length") as caught:
            server.create(prompt="Hi", stream=stream)
        assert caught.value.response.headers["Retry-After"] == "1"
        assert server.fetch("/health")[0] == 200
    wait_for(lambda: server.load() == (0, 0, 0))
    assert server.one(prompt="Hi")["finish_reason"]


def test_a_reader_that_stalls_holds_nobody_up_and_loses_nothing(server):
    """Each event carries the model's long name, so together they overfill the sockets' buffers."""
    tokens = 600
    body = ENDLESS | {"max_tokens": tokens, "stream": True, "return_token_ids": True}
    body |= {"n": BATCH, "temperature": 0}
    before = server.metrics()["generation_tokens_total"]
    with closing(server.connect()) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.request("POST", "/v1/completions", json.dumps(body), server.headers)
        wait_for(lambda: server.metrics()["generation_tokens_total"] == before + BATCH * tokens)
        assert server.load() == (0, 0, 0)
        assert server.one(prompt="Hi")["finish_reason"]
        page = connection.getresponse().read().decode()
    events = [json.loads(event.removeprefix("data: ")) for event in page.split("\n\n")[:-2]]
    assert sum(len(event["choices"][0]["token_ids"]) for event in events) == BATCH * tokens


def test_a_short_soak_loses_no_good_request(server):
    soak = Soak(server, at_once=16)
    asyncio.run(soak.run(120))
    assert soak.faults == []
    assert soak.counts == {"good": 80, "malformed": 20, "abandoned": 20}
