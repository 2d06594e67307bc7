import asyncio

import pytest

from backends import Chunk, DraftCounts
from tests.harness.scripted import EOS, ScriptedBackend


def test_tokens_that_arrive_together_count_one_by_one(run):
    async def three_at_a_time(request):
        yield Chunk(token_ids=[20])
        await asyncio.sleep(0.05)
        yield Chunk(token_ids=[21, 22, 23])
        await asyncio.sleep(0.05)
        drafts = DraftCounts(decode_steps=2, drafted=[2, 2, 1], accepted=[2, 1, 0])
        yield Chunk(token_ids=[24, EOS], finish_reason="stop", drafts=drafts)

    outcome = run("", ScriptedBackend(script=three_at_a_time))
    decoding_ms = max(1000 * (row["done_s"] - row["first_token_s"]) for row in outcome.rows)

    assert outcome.result["tokens"]["output"] == 6 * 6
    assert outcome.result["tpot_ms"]["max"] == pytest.approx(decoding_ms / 5)
    expected = {  # The warm-up is no part of it.
        "tokens_per_step": 2.5,
        "acceptance_by_position": [1.0, 0.5, 0.0],
        "decode_steps": 12,
        "drafts_by_position": [12, 12, 6],
    }
    assert outcome.result["speculation"].items() >= expected.items()
    assert "2.50 tokens per step; accepted by position 100%, 50%, 0%" in outcome.out
