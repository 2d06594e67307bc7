"""Each chunk's time and token count, whatever the server tells of its tokens."""

import asyncio
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends import Chunk, Request
from backends.http.events import read_openai
from backends.http.exchange import Exchange
from dataset.tokenize.tokenizer import load_tokenizer
from harness.load.client import Client
from harness.load.reply import ReplyTokenizer, StreamState
from tests.backends.test_streams import deliver
from tests.harness.conftest import write_tokenizer


class Replay:
    def __init__(self, chunks):
        self._chunks = chunks

    async def generate(self, request):
        for chunk in self._chunks:
            yield chunk


def collect(chunks, tokenizer=None, **request):
    client, reply = Client(Replay(chunks), ReplyTokenizer(tokenizer), 9, []), StreamState()
    asyncio.run(client.collect(Request(input_ids=[], max_new_tokens=999, **request), reply))
    assert reply.error is None
    times, counts = reply.chunks()
    assert (times[0], sum(counts)) == (reply.first_token_at, reply.output_tokens)
    return dict(zip(times, counts, strict=True))


def served(*reads):
    """Read n arrives at time n. It is an event, or a list of events in separate HTTP chunks."""

    def wire():
        yield b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
        for now[0], read in enumerate(reads, 1):
            events = read if isinstance(read, list) else [read]
            lines = [f"data: {json.dumps(event)}\n\n" for event in events]
            yield "".join(f"{len(line):x}\r\n{line}\r\n" for line in lines).encode()
        yield b"0\r\n\r\n"

    now = [0]
    deliver(wire(), exchange := Exchange(read_openai, hold_s=2.5, read_at=lambda: now[0]))
    return list(exchange._outbox)


def say(content=None, ids=None, finish=None, count=None, **delta):
    choice = {"delta": {"content": content, **delta}, "token_ids": ids, "finish_reason": finish}
    return {"choices": [choice], "usage": count and {"completion_tokens": count}}


def usage(count, **details):
    counts = {"completion_tokens": count, "completion_tokens_details": details}
    return {"choices": [], "usage": counts}


ROLE, STOP, LENGTH = say("", role="assistant"), say(finish="stop"), say(finish="length")
CALL = say(tool_calls=[{"function": {"name": "f"}}])
CASES = {
    "ids": (
        [ROLE, say("a", [5]), say("", [5, 6]), say("b", [5]), say("c", [5] * 3), LENGTH, usage(7)],
        {2: 1, 3: 2, 4: 1, 5: 3},
    ),
    "one read": (
        [[say("a", [5])] * 2, [say("b", [5])] * 3, [say("c", [5], "length"), usage(6)]],
        {1: 2, 2: 3, 3: 1},
    ),
    "stop token without an id": (
        [say("a", [5]), say("b", [5]), STOP, usage(3)],
        {1: 1, 2: 1, 3: 1},
    ),
    "stop token with the last text": ([say("a"), say("b", finish="stop"), usage(3)], {1: 1, 2: 2}),
    "stop token not counted": ([say("a"), say("long"), STOP, usage(2)], {1: 1, 2: 1}),
    "continuous usage": (
        [say("long", count=1), say("a", count=4), say("b", count=6), STOP, usage(7)],
        {1: 1, 2: 3, 3: 2, 4: 1},
    ),
    "usage with the last text": (
        [say("long", count=1), say("a", count=4), say("b", finish="length", count=6)],
        {1: 1, 2: 3, 3: 2},
    ),
    "usage that stands still": (
        [*[say("a", count=1)] * 3, LENGTH, usage(3)],
        {1: 1, 2: 1, 3: 1},
    ),
    "a token in each event": (
        [ROLE, say(reasoning="h"), say("a very long one"), CALL, LENGTH, usage(3)],
        {2: 1, 3: 1, 4: 1},
    ),
    "ids for only some events": (
        [say("a", [5]), say("b"), say("c", [5]), LENGTH, usage(3)],
        {1: 1, 2: 1, 3: 1},
    ),
    "by length": (
        [say("ab"), say("cdefgh"), say("ijkl"), STOP, usage(7)],
        {1: 1, 2: 3, 3: 2, 4: 1},
    ),
    "hidden reasoning": (
        [say("a"), say("b"), LENGTH, usage(102, reasoning_tokens=100)],
        {1: 101, 2: 1},
    ),
    "one token": ([ROLE, say("a", finish="stop"), usage(1)], {2: 1}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_servers_chunks_have_their_own_times_and_counts(name):
    reads, chunks = CASES[name]
    assert collect(served(*reads)) == chunks


def test_an_error_among_plain_events_fails_the_reply_and_keeps_the_tokens_before_it():
    *chunks, error = served(say("a"), say("b"), say("c") | {"error": "full"})
    assert "".join(chunk.text for chunk in chunks) == "ab" and "full" in str(error)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer") / "model")
    return load_tokenizer(str(folder))


@pytest.mark.parametrize("end", [[STOP], [STOP, usage(8)]])
def test_without_ids_a_token_belongs_to_the_chunk_that_completes_it(tokenizer, end):
    reads = [say(reasoning="thinking"), say(reasoning=" a b"), say("a b c lon"), say("ger-word")]
    assert collect(served(*reads, *end), tokenizer) == {1: 1, 2: 2, 3: 3, 4: 1, 5: 1}


def test_a_stop_sequence_drops_the_tokens_after_it(tokenizer):
    chunks = [
        Chunk(token_ids=[5], received_at=1),
        Chunk(token_ids=[6, 7, 8, 9, 9, 9], received_at=4, arrivals=[(2, 2), (3, 3), (4, 1)]),
    ]
    assert collect(chunks, stop_sequence=[7, 8]) == {1: 1, 2: 2, 3: 1}
    assert collect(chunks, tokenizer, stop_sequence=[6, 7]) == {1: 1, 2: 3}  # With its EOS.


def test_a_plug_ins_chunk_is_one_arrival_unless_it_lists_more():
    chunks = [
        Chunk(endpoint="a"),
        Chunk(token_ids=[5, 5], received_at=1),
        Chunk(token_ids=[5, 5, 5], received_at=3, arrivals=[(2, 1), (3, 2)]),
        Chunk(token_ids=[5], finish_reason="length"),
    ]
    *timed, (now, count) = collect(chunks).items()
    assert (timed, count) == ([(1, 2), (2, 1), (3, 2)], 1) and now > 3


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 2), st.integers(0, 9)), min_size=1),
    st.sampled_from([STOP, LENGTH]),
    st.integers(1, 30),
    st.integers(0, 30),
)
def test_the_counts_add_up_whatever_a_server_claims(events, end, total, hidden):
    reads = [say("a" * length, [5] * ids, count=count or None) for length, ids, count in events]
    chunks = collect(served(*reads, end, usage(total, reasoning_tokens=hidden)))
    assert min(chunks.values()) > 0
    assert all(before < after for before, after in itertools.pairwise(chunks))
