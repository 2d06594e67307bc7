"""The speculation experiment on real vLLM, which starts twice: without ngram, and with it."""

import os
import shlex
from pathlib import Path

import pytest

import loadgen_harness as lh
from harness.cli import commands
from harness.search import experiment
from tests.real_servers.test_runs import BENCHMARK, NGRAM, START, port, pytestmark  # noqa: F401


@pytest.mark.parametrize("server", ["vllm-experiment"])
def test_ngram_against_no_speculation(server, port, tmp_path, monkeypatch):  # noqa: F811
    collect, choices = experiment.collect_replies, []

    async def also_ask_for_logprobs(session, requests, levels):
        """Equal replies need no logprobs, so only this shows that the server gives them."""
        found = await collect(session, requests, levels)
        *start, last = found.replies[1].token_ids
        top = await session.backend.top_logprobs([*requests[1].input_ids, *start])
        choices.append((len(top), max(top, key=top.get) == last))
        return found

    monkeypatch.setattr(experiment, "collect_replies", also_ask_for_logprobs)
    monkeypatch.chdir(tmp_path)
    venv = Path(os.environ["REAL_SERVERS_DIR"], "vllm")
    start = shlex.join(map(str, [START, "vllm", venv, "--port", port]))
    argv = ["sweep", f"--benchmark={BENCHMARK}", "--output-dir=out", "--ready-timeout=900"]
    argv += ["--launch", f"{start} --speculative-config {{spec}}", "--vary", f"spec=None,{NGRAM}"]

    status = commands.execute([*argv, "--concurrency=2", "--requests=4"])

    result = lh.load("out")
    plain, ngram = result.variants
    assert (status, plain.speculates, ngram.speculates) == (0, False, True)
    assert (ngram.baseline, ngram.lossless.verdict) == (plain.name, "identical")
    assert (ngram.lossless.replies, ngram.lossless.tokens > 4) == (4, True)
    [level] = ngram.levels
    assert level.tokens_per_step > 1
    assert len(level.acceptance_by_position) == 3
    assert "tokens_per_s" in level.ratios
    assert choices == [(20, True)] * 2
