"""Tokens into streamed text, for byte-level tokenizers and for SentencePiece's kind."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from mtp_engine.server.messages import TextOptions
from mtp_engine.server.text import ReplyText
from mtp_engine.server.vocabulary import Vocabulary
from tests.mtp_engine.server.serving import MODEL

LETTERS = "ab \n🙂語é"
QUICK = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module", params=["byte level", "byte fallback"])
def codec(request, tokenizer):
    if request.param == "byte level":
        return tokenizer.backend_tokenizer
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    codec = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    codec.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    codec.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return codec


@QUICK
@given(
    prompt=st.text(LETTERS, min_size=1, max_size=3),
    text=st.text(LETTERS, max_size=16),
    stops=st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3),
    interval=st.integers(1, 4),
)
def test_the_pieces_make_the_text_up_to_the_stop_that_completes_first(
    codec, prompt, text, stops, interval
):
    options = TextOptions(tuple(stops), continues_prompt=True)
    reply, pieces = ReplyText(codec, options, codec.encode(prompt).ids, min_tokens=0), []
    for count, token in enumerate(codec.encode(text).ids, start=1):
        if reply.add(token):
            break
        if count % interval == 0:
            pieces.append(reply.take(is_last=False))
    hits = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert "".join(pieces) + reply.take(is_last=True) == text[: min(hits)[1] if hits else None]


@QUICK
@given(tokens=st.lists(st.integers(0, 260), max_size=12))
def test_bytes_that_are_no_text_come_out_as_the_tokenizer_has_them(tokenizer, tokens):
    codec = tokenizer.backend_tokenizer
    reply, text = ReplyText(codec, TextOptions(), [], min_tokens=0), ""
    for token in tokens:
        reply.add(token)
        text += reply.take(is_last=False)
    assert text + reply.take(is_last=True) == codec.decode(tokens)


def test_the_bytes_of_tokens_spell_their_text():
    vocabulary, text = Vocabulary(MODEL), " a🙂語<|im_end|>"
    spelled = list(map(vocabulary.spell, vocabulary.encode(text, add_special_tokens=False)))
    assert b"".join(bytes(raw) for _, raw in spelled).decode() == text
    assert any(name.startswith("bytes:\\xf0") for name, _ in spelled)
