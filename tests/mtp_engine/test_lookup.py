import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mtp_engine import SamplingParams
from mtp_engine.lookup import continuation
from mtp_engine.torch.drafting import _repeats
from tests.mtp_engine import tiny


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3], [4, 5, 6]),
        ([1, 2, 3, 4, 5, 6, 7, 9, 2, 3], []),
        ([1, 2, 3, 4, 1, 2, 3, 5, 6, 7, 1, 2, 3], [5, 6, 7]),
        ([8, 9, 1, 2, 3, 4, 1, 2, 3, 5, 8, 9, 1, 2, 3], [4, 1, 2]),
        ([0, 0, 0, 0], [0, 0, 0]),
        ([0xD800, 200_000, 0xD800, 200_000, 0xD800], [200_000, 0xD800, 200_000]),
        ([7], []),
    ],
    ids=["copy", "too short", "latest", "longest", "loop", "any id", "one token"],
)
def test_the_longest_and_then_the_latest_match_goes_on(tokens, expected):
    assert continuation(tokens, 3) == expected


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 6))
def test_a_guess_is_made_exactly_when_the_last_three_tokens_came_before(tokens, count):
    followers = {tokens[i + 3] for i in range(len(tokens) - 3) if tokens[i : i + 3] == tokens[-3:]}
    guess = continuation(tokens, count)
    assert len(guess) == (count if followers else 0)
    assert set(guess[:1]) <= followers


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(0, 1), min_size=1, max_size=60))
def test_torch_copies_from_the_same_place(tokens):
    text = torch.tensor([[*tokens, 0, 1]], device=tiny.DEVICE)
    back = int(_repeats(text, text.new_tensor([0]), text.new_tensor([len(tokens) - 1]), 64))
    assert continuation(tokens, 60) == (tokens[-back:] * 60)[: 60 if back else 0]


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    """With so few tokens, a random model often repeats itself."""
    folder = tmp_path_factory.mktemp("repetitive")
    tiny.save_mtp_head(folder / "head", tiny.save_model(folder / "model", vocab_size=6))
    return folder


@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("with_head", [False, True])
def test_lookup_saves_passes_and_changes_no_token(tiny_engine, with_head, delayed):
    prompts = [[token, 1, 2] for token in range(6)]
    params = SamplingParams(max_new_tokens=80, ignore_eos=True)
    options = {"speculative_steps": 3, "prompt_lookup": True, "delayed_sampling": delayed}
    engine = tiny_engine(**options, **{} if with_head else {"draft_head": None})
    plain, ends = tiny_engine().generate(prompts, params), engine.generate(prompts, params)
    assert [end.token_ids for end in ends] == [end.token_ids for end in plain]
    assert sum(sum(end.accepted) for end in ends) > 20


def test_the_head_drafts_as_if_lookup_had_never_let_it_rest(tiny_engine):
    drafted = {False: {}, True: {}}

    def recording(text, drafts):
        drafted[look_up][len(text)] = drafts[:1], continuation(text, 1)
        if look_up and (copied := continuation(text, len(drafts))):
            assert drafts == copied

    for look_up in (False, True):
        params = SamplingParams(max_new_tokens=150, temperature=1, seed=1, ignore_eos=True)
        engine = tiny_engine(speculative_steps=3, prompt_lookup=look_up)
        tiny.watch_drafts(engine, recording)
        engine.generate([[1, 2]], params)
    rested = min(length for length, (_, copied) in drafted[True].items() if copied)
    later = [n for n, (_, copied) in drafted[True].items() if n > rested and not copied]
    compared = [length for length in later if length in drafted[False]]
    assert len(compared) > 10
    assert all(drafted[True][length] == drafted[False][length] for length in compared)


def test_anyone_elses_head_drafts_alone_by_default(tiny_engine):
    assert tiny_engine(speculative_steps=3).config.prompt_lookup is False
