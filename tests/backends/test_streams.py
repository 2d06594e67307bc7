"""Responses become chunks, however they are split: recorded ones, and synthetic ones."""

import asyncio
import itertools
import json
import time
from email.utils import formatdate

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from backends import RequestError, Usage
from backends.http.address import parse_address
from backends.http.connection import Connection
from backends.http.endpoint import HttpResponse, _ResponseListener
from backends.http.events import read_llamacpp, read_ollama, read_openai
from backends.http.exchange import Exchange, retry_after_s
from backends.http.framing import ServerSentEvents
from tests.backends.fake_server import SHARED, page, sse

READERS = {
    "/v1/completions": read_openai,
    "/v1/chat/completions": read_openai,
    "/completion": read_llamacpp,
    "/api/generate": read_ollama,
    "/api/chat": read_ollama,
}


def read_recording(path):
    """vLLM's and SGLang's keep only a body, in another file. It is replayed as chunked lines."""
    recording = json.loads(path.read_text("utf-8"))
    if "response" in recording:
        return recording
    status, body = recording["status"], path.with_suffix(".response").read_bytes()
    headers = [("content-type", recording["content_type"] or ""), ("transfer-encoding", "chunked")]
    response = {"status": status, "status_line": f"HTTP/1.1 {status} X", "headers": headers}
    chunks = [line.decode() for line in body.splitlines(keepends=True)]
    return {"request": {"path": recording["path"]}, "response": response | {"chunks": chunks}}


EXCHANGES = {
    f"{path.parent.name}/{path.stem}": read_recording(path)
    for path in sorted(SHARED.glob("recordings/*/*.json"))
}
RECORDINGS = {name: each for name, each in EXCHANGES.items() if each["request"]["path"] in READERS}


class Transport:
    def is_closing(self):
        return False

    def write(self, data):
        pass

    def abort(self):
        pass


def deliver(pieces, listener):
    connection = Connection(id, id)
    connection.connection_made(Transport())
    connection.send(b"", listener, getattr(listener, "take_token", None))
    for piece in pieces:
        connection.data_received(piece)
    connection.eof_received()
    connection.connection_lost(None)


def replay(pieces, read=read_openai):
    """(text, ids, finish reason, prompt count, output count), or the cause of the failure."""
    deliver(pieces, exchange := Exchange(read, hold_s=60))
    *_, last = chunks = list(exchange._outbox)
    if isinstance(last, RequestError):
        return str(last)
    text = "".join(chunk.reasoning + chunk.text for chunk in chunks)
    ids = [token for chunk in chunks for token in chunk.token_ids]
    counts = (last.usage.input_tokens, last.usage.output_tokens) if last.usage else (None, None)
    return text, ids, last.finish_reason, *counts


def on_the_wire(response):
    headers = "".join(f"{name}: {value}\r\n" for name, value in response["headers"])
    parts = [chunk.encode() for chunk in response["chunks"]]
    if "chunked" in headers:
        parts = [b"%x\r\n%b\r\n" % (len(part), part) for part in (*filter(None, parts), b"")]
    return [f"{response['status_line']}\r\n{headers}\r\n".encode(), *parts]


def expected(response):
    """By plain reading of the whole body. None for a failure."""
    lines = "".join(response["chunks"]).split("\n")
    events = [json.loads(line.removeprefix("data:")) for line in lines if "{" in line]
    if response["status"] != 200 or any("error" in event for event in events):
        return None
    text, ids, finish, counts = "", [], None, (None, None)
    for event in events:
        for part in event.get("choices", [event]):
            said = part.get("delta") or part.get("message") or part
            text += said.get("content") or said.get("text") or said.get("response") or ""
            own = {"eos": "stop", "limit": "length"}.get(part.get("stop_type"))
            finish = part.get("finish_reason") or part.get("done_reason") or own or finish
            ids += part.get("tokens") or part.get("token_ids") or []
        for names in ("prompt_tokens completion_tokens", "tokens_evaluated tokens_predicted",
                      "prompt_eval_count eval_count"):  # fmt: skip
            found = tuple(map((event.get("usage") or event).get, names.split()))
            counts = found if any(found) else counts
    return (text, ids, finish, *counts) if finish in ("stop", "length") else None


@pytest.mark.skipif(not RECORDINGS, reason="needs ../shared/recordings")
@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recorded_exchange_replays_whole_and_split_at_every_byte(name):
    response, read = RECORDINGS[name]["response"], READERS[RECORDINGS[name]["request"]["path"]]
    pieces = on_the_wire(response)
    outcome, wire = replay(pieces, read), b"".join(pieces)

    assert (None if isinstance(outcome, str) else outcome) == expected(response), outcome
    assert replay([wire], read) == outcome
    assert replay([wire[n : n + 1] for n in range(len(wire))], read) == outcome


@pytest.mark.skipif(not RECORDINGS, reason="needs ../shared/recordings")
def test_every_other_recorded_page_replays_split_at_every_byte():
    async def read(wire):
        listener = _ResponseListener(parse_address("127.0.0.1", {}))
        deliver([wire[n : n + 1] for n in range(len(wire))], listener)
        return await listener.page

    others = [each["response"] for name, each in EXCHANGES.items() if name not in RECORDINGS]
    assert others
    for response in others:
        found = asyncio.run(read(b"".join(on_the_wire(response))))
        assert found == HttpResponse(response["status"], "".join(response["chunks"]))


@pytest.mark.skipif(not RECORDINGS, reason="needs ../shared/recordings")
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("llama.cpp/shared_kv_error_stream", "sent an error: Context size has been exceeded."),
        ("ollama/native_repeat_stream", "cut short"),
        ("ollama/native_overflow_prompt_strict", "HTTP 400: the input length exceeds the context"),
        ("transformers/chat_unknown_model", "HTTP 400: Server is pinned to"),
        ("transformers/chat_max0_stream", "sent an error: `max_new_tokens` must be greater"),
        ("vllm-0.33.0/error_bad_id", "sent an error: Token id 999999 is out of vocabulary"),
        ("vllm-0.33.0/error_overlong", "HTTP 400: This model's maximum context length is 2048"),
        ("sglang-0.5.23/error_overlong", "HTTP 400: The input (2100 tokens) is longer"),
    ],
)
def test_a_recorded_failure_gives_the_servers_words(name, cause):
    read = READERS[RECORDINGS[name]["request"]["path"]]
    assert cause in replay(on_the_wire(RECORDINGS[name]["response"]), read)


@pytest.mark.skipif(not RECORDINGS, reason="needs ../shared/recordings")
def test_every_recorded_count_that_comes_before_the_streams_end_is_the_final_one():
    checked = set()
    for name, recording in RECORDINGS.items():
        exchange = Exchange(READERS[recording["request"]["path"]], hold_s=60)
        deliver(on_the_wire(recording["response"]), exchange)
        *earlier, last = exchange._outbox
        if not isinstance(last, RequestError) and last.usage and last.usage.output_tokens:
            end = earlier[-1].provisional_end if earlier else None
            if end and not end.is_usage:
                assert end.output_tokens == last.usage.output_tokens, name
                checked.add(name.split("-")[0])
    assert checked == {"vllm", "sglang"}


def unframed(body):
    return b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n" + body


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text(), max_size=4), st.sampled_from(["\n", "\r\n", "\r"]), st.data())
def test_any_line_ending_and_any_cuts_give_the_same_reply(texts, end, data):
    choices = [*({"text": text} for text in texts), {"finish_reason": "stop"}]
    events = [json.dumps({"choices": [choice]}, ensure_ascii=False) for choice in choices]
    wire = unframed("".join(f": ping{end}data: {event}{end}{end}" for event in events).encode())
    cuts = sorted(data.draw(st.sets(st.integers(1, len(wire) - 1))))
    pieces = [wire[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
    assert replay(pieces) == ("".join(texts), [], "stop", None, None)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.binary())
def test_noise_is_a_failure_with_a_cause(noise):
    assert isinstance(replay([noise]), str)
    assert isinstance(replay([unframed(b"data: " + noise)]), str)


@pytest.mark.parametrize(
    ("wire", "cause"),
    [
        (sse({"choices": [{"text": "a", "finish_reason": "abort"}]}), "with `abort`"),
        (sse({"choices": [{"finish_reason": "content_filter"}]}), "with `content_filter`"),
        (sse({"choices": [{"finish_reason": "error", "error": {"message": "no"}}]}), "error: no"),
        (sse({"object": "error", "message": "full"}), "sent an error: full"),
        (sse({"choices": [{"token_ids": [2**40]}]}), "garbage"),
        (sse({"choices": [{"finish_reason": "stop"}]}, {"error": "late"}), "sent an error: late"),
        (unframed(b'event: error\ndata: {"message": "no"}\n\n'), "sent an error: no"),
        (unframed(b'event: error\ndata:"C:\\x"\ndata:is full\n\n'), 'an error: "C:\\x" is full'),
        (page("", 307, "location: /a\x9b2J\r\n"), "to /a\xc2 2J; give"),
        (page("<html>log in</html>"), "garbage: <html>log in"),
        (page("", 307, "location: http://127.0.0.1/x?key=1\r\n"), "to http://127.0.0.1/x; give"),
    ],
)
def test_failures_that_no_recording_has(wire, cause):
    assert cause in replay([wire])


def call(**function):
    return {"tool_calls": [{"index": 0, "function": function}]}


def text_part(text):
    return {"type": "text", "text": text}


GEMINI_THOUGHT = {"extra_content": {"google": {"thought": True}}}
DELTAS = {
    "tool call": ([call(name="f", arguments=""), call(arguments="{"), call(arguments="}")], "|f{}"),
    "arguments as an object": ([call(name="f", arguments={"a": 1})], '|f{"a": 1}'),
    "tool call that opens with its id": ([{"tool_calls": [{"id": "1"}]}, call(name="f")], "| f"),
    "custom tool": ([{"tool_calls": [{"custom": {"name": "f", "input": "x"}}]}], "|fx"),
    "function call": ([{"function_call": {"name": "f", "arguments": "{}"}}], "|f{}"),
    "text and a call": ([{"content": "a", **call(name="f")}], "|af"),
    "refusal": ([{"content": None, "refusal": "No"}, {"refusal": "."}], "|No."),
    "audio": ([{"audio": {"transcript": "a"}}, {"audio": {"data": "AAAA"}}], "|a"),
    "mistral": (
        [
            {"content": [{"type": "thinking", "thinking": [text_part("hm")]}]},
            {"content": [{"type": "reference", "reference_ids": [1]}, text_part("a")]},
            {"content": "b"},
        ],
        "hm|ab",
    ),
    "openrouter": (
        [
            {"reasoning_details": [{"type": "reasoning.text", "text": "h"}]},
            {"reasoning": "m", "reasoning_details": [{"type": "reasoning.text", "text": "m"}]},
            {"reasoning_details": [{"type": "reasoning.summary", "summary": "!"}]},
            {"content": "a", "reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]},
        ],
        "hm!|a",
    ),
    "litellm": (
        [
            {"thinking_blocks": [{"type": "thinking", "thinking": "h"}]},
            {"reasoning_content": "m", "thinking_blocks": [{"type": "thinking", "thinking": "m"}]},
            {"content": "a", "provider_specific_fields": {}, "audio": None, "tool_calls": None},
        ],
        "hm|a",
    ),
    "gemini": (
        [
            {"content": "<thought>h", **GEMINI_THOUGHT},
            {"content": "m", **GEMINI_THOUGHT},
            {"content": "</thought>a"},
            {"content": "b", "extra_content": {"google": {"thought_signature": "x"}}},
        ],
        "hm|ab",
    ),
    "gemini at once": ([{"content": "<thought>hm</thought>a", **GEMINI_THOUGHT}], "hm|a"),
}
NO_TOKENS = [
    {"choices": [], "prompt_filter_results": [{"prompt_index": 0}]},
    {"choices": [{"finish_reason": "", "content_filter_offsets": {"check_offset": 2}}]},
    {"choices": [{"delta": {"content": [], "refusal": "", "tool_calls": []}}], "usage": {}},
    {"choices": [{"delta": None}], "usage": None, "error": None},
    {"choices": None},
]


def chunks_of(*events):
    deliver([sse(*events)], exchange := Exchange(read_openai, hold_s=60))
    return list(exchange._outbox)


@pytest.mark.parametrize("name", DELTAS)
def test_every_shape_of_delta_is_a_reply_that_starts_with_its_first_fragment(name):
    deltas, reply = DELTAS[name]
    first, *rest = ({"choices": [{"delta": delta}]} for delta in deltas)
    end = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
    chunks = chunks_of(*NO_TOKENS, first, *rest, end, *NO_TOKENS)

    thought, text = ("".join(getattr(c, key) for c in chunks) for key in ("reasoning", "text"))
    assert (f"{thought}|{text}", chunks[-1].finish_reason) == (reply, "stop")
    alone = chunks_of(first, end)[0]
    assert (chunks[0].reasoning, chunks[0].text) == (alone.reasoning, alone.text) != ("", "")


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("tool_calls", "stop"),
        ("function_call", "stop"),
        ("STOP", "stop"),
        ("model_length", "length"),
    ],
)
def test_providers_finish_reasons(given, reason):
    assert replay([sse({"choices": [{"text": "a", "finish_reason": given}]})])[2] == reason


def piece(text=None, finish=None, count=None, **usage):
    choices = [{"text": text, "finish_reason": finish}] if text or finish else []
    return {"choices": choices, "usage": count and {"completion_tokens": count, **usage}}


@pytest.mark.parametrize(
    ("events", "usage"),
    [
        ([piece("a", count=1), piece("b", "stop", 3)], Usage(output_tokens=3)),
        ([piece("a", count=1), piece("b", count=2), piece(finish="stop")], Usage(output_tokens=2)),
        ([piece("a"), piece(count=2), piece(finish="stop"), piece()], Usage(output_tokens=2)),
        ([piece("a", count=1), piece(finish="stop"), piece(count=2)], Usage(output_tokens=2)),
        ([piece("a", count=1), piece("b"), piece(finish="stop")], None),
        ([piece("a", count=1), piece("b", "stop")], None),
        (
            [piece("a", "stop", 2, prompt_cache_hit_tokens=64)],
            Usage(output_tokens=2, cached_tokens=64),
        ),
        (
            [piece("a", "stop", 2, prompt_tokens=7, total_tokens=109)],
            Usage(input_tokens=7, output_tokens=2, reasoning_tokens=100),
        ),
    ],
)
def test_usage_counts_wherever_it_comes_unless_tokens_follow_it(events, usage):
    assert chunks_of(*events)[-1].usage == usage


HEAD = b"HTTP/1.1 200 OK\r\n"
TOKEN = b'data: {"choices": [{"text": "a"}]}\n'


@pytest.mark.parametrize(
    ("start", "again", "most_mib", "cause"),
    [
        (HEAD, b"a: b\r\n" * 1000, 0.2, "headers do not end"),
        (HEAD + b"a: ", b"b" * 1000, 0.2, "headers do not end"),
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n", 0.2, "headers do not end"),
        (HEAD + b"transfer-encoding: chunked\r\n\r\n0\r\na: ", b"b" * 1000, 0.2, "do not end"),
        (unframed(b""), TOKEN, 0.001, "garbage"),
        (unframed(b""), b"data: a\n", 0.001, "garbage"),
        (unframed(b"data: {\n"), b"data:\n", 0.1, "garbage"),
        (unframed(b"event: error\n"), b"data: a\n", 0.1, "sent an error"),
        (unframed(b"data: {\n"), b"data: %b\n" % (b"a" * 60_000), 17, "does not end"),
        (unframed(b"data: "), b"a" * 60_000, 17, "does not end"),
        (unframed(TOKEN + b"\n"), b": %b\n\n" % (b"a" * 60_000), 17, "does not end"),
        (HEAD + b"content-type: application/json\r\n\r\n", b" " * 60_000, 17, "does not end"),
        (b"HTTP/1.1 500 X\r\n\r\n", b"a" * 60_000, 1.1, "HTTP 500: aaa"),
    ],
    ids=itertools.count(),
)
def test_a_response_without_end_fails_within_so_many_bytes(start, again, most_mib, cause):
    def pieces():
        yield start
        for _ in range(int(most_mib * 2**20 / len(again))):
            if exchange._over:
                return
            yield again
        pytest.fail("it is still being read")

    exchange = Exchange(read_openai, hold_s=60)
    deliver(pieces(), exchange)
    assert cause in str(exchange._outbox[-1])


def test_an_event_may_span_lines():
    lines = json.dumps({"choices": [{"text": "a"}, {"finish_reason": "stop"}]}, indent=0).split()
    body = "".join(f"data: {line}\n" for line in ["", *lines]).encode()
    assert replay([unframed(body)])[:3] == ("a", [], "stop")


def test_much_text_is_not_held_back_from_the_check_of_its_length():
    exchange = Exchange(read_openai, hold_s=60)
    exchange.head(200, {})
    for _ in range(50):
        exchange.body(b'data: {"choices": [{"text": "%b"}]}\n\n' % (b"a" * 100_000))
    assert sum(len(chunk.text) for chunk in exchange._outbox) > 4_000_000


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "content"])
@pytest.mark.parametrize("opening", [{}, {"content": ""}, {"content": None}])
def test_the_first_chunk_is_the_first_with_generated_content(field, opening):
    exchange = Exchange(read_openai, hold_s=60)
    exchange.head(200, {"content-type": "text/event-stream"})
    for delta, chunks in (({"role": "assistant", **opening}, 0), ({field: "Hm"}, 1)):
        exchange.body(b"data: %b\n\n" % json.dumps({"choices": [{"delta": delta}]}).encode())
        assert len(exchange._outbox) == chunks


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.sampled_from([b"data: {", b"}", b"\r", b"\n", b"event: error", b"data: {}\n\n"]))
)
@example([b"data: {}\r\rdata: {}\n\n"])
def test_events_do_not_depend_on_the_cuts(pieces):
    def events(pieces):
        framing = ServerSentEvents()
        return [event for piece in pieces for event in framing.feed(piece)] + [*framing.finish()]

    wire = b"".join(pieces)
    assert events(pieces) == events([wire]) == events([bytes([byte]) for byte in wire])


@pytest.mark.parametrize("label", ["", "content-type: text/plain\r\n"])
def test_events_need_no_label(label):
    body = 'data: {"choices": [{"text": "a", "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'
    assert replay([page(body, headers=label)]) == ("a", [], "stop", None, None)


def test_a_pace_below_one_token_a_pass_is_ignored():
    choice = {"text": "a", "finish_reason": "stop", "avg_decoded_tokens_per_iter": 1e-320}
    wire = sse({"choices": [choice], "usage": {"completion_tokens": 9}})
    assert replay([wire]) == ("a", [], "stop", None, 9)


@pytest.mark.parametrize("count", [-1, 2**31])
@pytest.mark.parametrize(
    ("read", "event"),
    [
        (read_openai, '{"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": N}}'),
        (
            read_openai,
            '{"choices": [{"finish_reason": "stop"}], "usage": {"completion_tokens": N}}',
        ),
        (read_llamacpp, '{"stop": true, "stop_type": "eos", "tokens_evaluated": N}'),
        (read_llamacpp, '{"stop": true, "stop_type": "eos", "timings": {"draft_n_accepted": N}}'),
        (read_ollama, '{"done_reason": "stop", "eval_count": N}'),
    ],
)
def test_an_impossible_count_is_garbage(read, event, count):
    assert "garbage" in replay([page(f"data: {event.replace('N', str(count))}\n\n")], read)


def test_an_output_count_of_zero_is_no_count():
    usage = {"prompt_tokens": 5, "completion_tokens": 0}
    wire = sse({"choices": [{"text": "a b", "finish_reason": "stop"}], "usage": usage})
    assert replay([wire]) == ("a b", [], "stop", 5, None)


def test_a_reply_ends_with_its_last_token_even_after_its_finish_reason():
    exchange = Exchange(read_openai, hold_s=60, read_at=itertools.count(1).__next__)
    exchange.head(200, {"content-type": "text/event-stream"})
    token = b'{"choices": [{"text": "a", "finish_reason": "stop"}]}'
    for event in (token, token, token, b'{"usage": {"completion_tokens": 3}}', b"[DONE]"):
        exchange.body(b"data: %b\n\n" % event)
    assert [chunk.received_at for chunk in exchange._outbox] == [1, 3, 3]
    assert [chunk.delay_s for chunk in exchange._outbox] == [0, 1, 2]


def test_retry_after_in_each_of_its_forms():
    assert retry_after_s({"retry-after": "2"}) == 2
    assert retry_after_s({"retry-after": "2", "retry-after-ms": "1500"}) == 1.5
    assert 500 < retry_after_s({"retry-after": formatdate(time.time() + 600, usegmt=True)}) <= 600
    assert retry_after_s({"retry-after": "soon"}) == retry_after_s({}) == 0
