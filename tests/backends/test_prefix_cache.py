"""What a request's salt, session and tools become, and the server's counts of cache hits."""

import asyncio
from dataclasses import replace

import pytest

from backends import RequestError
from backends.refusals import UNSALTED
from tests.backends.fake_server import SHARED, completion, models, page, serving, sse
from tests.backends.test_server import REQUEST, VLLM, nothing, plain_environment, use  # noqa: F401

CHAT = "/v1/chat/completions"
CHAT_REQUEST = replace(REQUEST, messages=[{"role": "user", "content": "Hi"}])
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
OLLAMA = {
    "/v1/models": models("library"),
    "/api/version": page({"version": "1"}),
    "/api/generate": page({}),
    "/api/chat": page('{"message": {"content": "a"}, "done_reason": "stop"}\n'),
}


async def send(backend, request=REQUEST, **changes):
    """Return the endpoint that served the request."""
    return [chunk async for chunk in backend.generate(replace(request, **changes))][0].endpoint  # noqa: RUF015


def sending(name, values, request=REQUEST):
    async def work(backend):
        return [await send(backend, request, **{name: value}) for value in values]

    return work


@pytest.mark.parametrize("owner", ["vllm", "sglang", "tensorrt_llm", "loadgen-harness"])
@pytest.mark.parametrize("is_chat", [False, True])
def test_a_salt_is_sent_and_a_request_without_one_gets_its_own(owner, is_chat):
    work = sending("cache_salt", ["a", "a", "b", None, None], CHAT_REQUEST if is_chat else REQUEST)
    with serving(VLLM | {"/v1/models": models(owner), CHAT: completion([7])}) as server:
        use(server.url, work=work, prefix_cache=True)
    salts = [seen.body["cache_salt"] for seen in server.seen if seen.body]
    assert (salts[:3], len(set(salts))) == (["a", "a", "b"], 4)


def test_llamacpp_caches_only_requests_with_a_salt():
    reply = sse({"content": "a", "tokens": [7], "stop": True, "stop_type": "limit"})
    with serving({"/v1/models": models("llamacpp"), "/completion": reply}) as server:
        use(server.url, work=sending("cache_salt", ["a", None]))
    assert [body["cache_prompt"] for body in server.bodies("/completion")] == [True, False]


@pytest.mark.parametrize(
    ("routes", "warning"),
    [
        ({"/v1/models": models("vllm")}, None),
        ({"/v1/models": models("llamacpp")}, UNSALTED),
        ({"/v1/models": models("someone")}, UNSALTED),
        (OLLAMA, UNSALTED),
        ({"/v1/models": models("loadgen-harness")}, "with --prefix-cache"),
        (
            {
                "/v1/models": models("vllm"),
                "/metrics": page('vllm:cache_config_info{enable_prefix_caching="False"} 1.0'),
            },
            "with --enable-prefix-caching",
        ),
        (
            {"/v1/models": models("sglang"), "/server_info": page({"disable_radix_cache": True})},
            "without --disable-radix-cache",
        ),
    ],
)
def test_a_cache_that_cannot_be_measured_is_a_warning_only_where_it_is_wanted(routes, warning):
    with serving(routes) as server:
        on, off = (use(server.url, work=nothing, prefix_cache=each)[0] for each in (True, False))
    assert [warning in text for text in on.warnings] == [True] * bool(warning)
    assert on.deviations == off.warnings == []
    assert len(off.deviations) == (routes is OLLAMA)


def test_a_refused_salt_does_not_advise_to_switch_a_wanted_cache_off():
    async def work(backend):
        error = RequestError()
        error.refusal = "cache_salt: extra inputs are not permitted"
        return await backend.adapt(REQUEST, error)

    with serving({"/v1/models": models("tensorrt_llm")}) as server:
        assert use(server.url, work=work, prefix_cache=True)[1].side_effect == UNSALTED


@pytest.mark.parametrize("owner", ["vllm", "sglang", "tensorrt_llm", "llamacpp", "someone", None])
def test_tools_go_with_the_messages(owner):
    routes = {"/v1/models": models(owner), CHAT: completion([7])} if owner else OLLAMA
    with serving(routes) as server:
        use(server.url, work=sending("tools", [TOOLS, [], None], CHAT_REQUEST))
    bodies = server.bodies(CHAT if owner else "/api/chat")
    assert [body.get("tools", "absent") for body in bodies] == [TOOLS, "absent", "absent"]


def test_ollama_gets_the_arguments_of_earlier_tool_calls_as_objects():
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    with serving(OLLAMA) as server:
        use(server.url, work=sending("messages", [[{"role": "assistant", "tool_calls": [call]}]]))
    [message] = server.bodies("/api/chat")[0]["messages"]
    assert message["tool_calls"][0]["function"]["arguments"] == {"x": 1}
    assert call["function"]["arguments"] == '{"x": 1}'


def test_conversations_are_spread_evenly_and_each_stays_on_its_endpoint():
    async def work(backend):
        await asyncio.gather(*(send(backend, session=name) for name in "abcd"))
        await sending("session", "dcbaaab")(backend)

    with serving(VLLM) as one, serving(VLLM) as two:
        use(one.url, two.url, work=work)
    sessions = [{s.headers["x-session-id"] for s in each.seen if s.body} for each in (one, two)]
    assert sessions == [{"a", "c"}, {"b", "d"}]


def test_only_the_conversation_that_was_silent_longest_is_forgotten(monkeypatch):
    async def work(backend):
        await sending("session", ["a", "b", "a", "c", None])(backend)
        return list(backend._endpoint_of_session)

    monkeypatch.setattr("backends.http.server._MOST_SESSIONS", 2)
    with serving(VLLM) as one, serving(VLLM) as two:
        assert use(one.url, two.url, work=work)[1] == ["a", "c"]
    assert sum("x-session-id" in seen.headers for seen in one.seen + two.seen) == 4


def counts_of_a_run(owner, metrics):
    """Send a warm-up and then two prompts, each of 10 tokens."""

    async def work(backend):
        await send(backend)
        await backend.begin_run()
        await send(backend), await send(backend)
        return await backend.end_run()

    pages, reply = iter(metrics), completion([7], usage={"prompt_tokens": 10})
    routes = {"/v1/models": models(owner), "/v1/completions": reply}
    with serving(routes | {"/metrics": lambda _: page(next(pages, metrics[-1]))}) as server:
        stats = use(server.url, work=work, prefix_cache=True)[1]
    return stats.cached_tokens, stats.queried_tokens


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/recordings")
@pytest.mark.parametrize(
    ("folder", "counts"), [("vllm-0.33.0-ngram", (128, 489)), ("sglang-0.5.23-ngram", (158, 573))]
)
def test_real_counters_give_cached_and_queried_tokens(folder, counts, monkeypatch):
    monkeypatch.setattr("backends.http.server._LATE_COUNTER_WAITS_S", ())
    owner = folder.split("-")[0]
    before, after = (
        (SHARED / f"recordings/{folder}/{name}.response").read_text("utf-8")
        for name in ("metrics_before", "metrics")
    )
    assert counts_of_a_run(owner, [before] * (2 + (owner == "vllm")) + [after]) == counts


@pytest.mark.parametrize(
    ("requests", "counts"),
    [([5, 5, 5, 6, 6, 7, 8], (8, 20)), ([5, 6, 7], (4, None))],
    ids=["late", "one server of many"],
)
def test_counters_are_read_once_they_include_every_reply(requests, counts, monkeypatch):
    monkeypatch.setattr("backends.http.server._LATE_COUNTER_WAITS_S", (0, 0))
    layout = "sglang:prompt_tokens_total {}\nsglang:cached_tokens_total {}"
    assert counts_of_a_run("sglang", [layout.format(10 * n, 4 * n) for n in requests]) == counts


def test_vllm_with_its_cache_off_has_no_hits_in_all_its_prompt_tokens():
    layout = "vllm:prefix_cache_queries_total 0\nvllm:prompt_tokens_total {}"
    assert counts_of_a_run("vllm", [layout.format(n) for n in (0, 0, 10, 30)]) == (0, 20)
