"""The whole path, on the real model."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from backends import BackendError
from tests.harness.scripted import ScriptedBackend

RUN_HARNESS = Path(__file__).parents[2] / "run_harness.py"
SMALL = ["--samples", "4", "--max-new-tokens", "8", "--min-duration", "0"]


def test_offline_in_both_modes(launch):
    harness = launch(RUN_HARNESS, *SMALL, "--mode", "both", "--max-batch-size", "3")
    harness.wait_for_message("Offline performance")
    both = harness.finish(300)
    performance, accuracy = (both / "performance").result, (both / "accuracy").result

    assert both.status == 0, both.err
    assert (performance["backend"], performance["status"]) == ("local", "valid")
    assert both.out.count(f"Faster      {performance['faster']}") == 1
    assert performance["tokens"] == accuracy["tokens"]
    assert accuracy["accuracy"]["gen_tok_len"] == accuracy["tokens"]["output"]
    assert accuracy["accuracy"]["rouge1"] > 0
    assert all(row["text"].strip() for row in (both / "accuracy").rows)


@pytest.mark.parametrize(
    ("backend", "seconds", "is_probed"),
    [("local", 10, False), ("local", 11, True), ("vllm", 10, True), ("vllm", 0, False)],
)
def test_only_a_short_run_on_the_engine_sizes_itself_by_its_first_pass(
    run, backend, seconds, is_probed
):
    class Unplugged(ScriptedBackend):
        async def start(self):
            return replace(await super().start(), name=backend)

        async def generate(self, request):
            if self.requests:
                raise BackendError("unplugged")
            async for chunk in super().generate(request):
                yield chunk

    outcome = run(f"--min-duration {seconds}", Unplugged())
    assert ("Probing" in outcome.err) == is_probed
    assert outcome.result["settings"]["self_sized"] == (seconds > 0 and not is_probed)


@pytest.mark.parametrize("endpoints", [["first", "second"], 2])
def test_a_plug_in_may_describe_its_endpoints_in_its_own_way(run, endpoints):
    class PlugIn(ScriptedBackend):
        async def start(self):
            return replace(await super().start(), settings={"endpoints": endpoints})

    assert run("--accuracy", PlugIn()).result["status"] == "valid"


def test_speculation_is_reported_and_changes_no_reply(command, tmp_path):
    def run(name, *flags):
        flags = [*SMALL, "--accuracy", "--scenario", "SingleStream", *flags]
        return command("run", *flags, "--output-dir", name, folder=tmp_path / name)

    plain = run("plain", "--speculative-steps", "0")
    drafted = run("drafted", "--speculative-steps", "2", "--delayed-sampling")
    figures, tokens = drafted.result["speculation"], drafted.result["tokens"]["output"]

    assert [row["text"] for row in drafted.rows] == [row["text"] for row in plain.rows]
    assert plain.result["speculation"] is None
    assert (figures["steps"], len(figures["acceptance_by_position"])) == (2, 2)
    assert figures["tokens_per_step"] == round((tokens - 4) / figures["decode_steps"], 4) > 1
    assert f"{figures['tokens_per_step']:.2f} tokens per step" in drafted.out
    assert drafted.result["settings"]["backend"]["delayed_sampling"] is True
    added = set(drafted.result["deviations"]) - set(plain.result["deviations"])
    assert added == {
        "speculative decoding with a self-trained draft head",
        "some drafts are copied from earlier text (prompt lookup)",
    }
    assert {f["code"] for f in drafted.result["findings"] if f["text"] in added} == {"speculation"}

    tree = run("tree", "--draft-tree", "6")
    assert [row["text"] for row in tree.rows] == [row["text"] for row in plain.rows]
    assert tree.result["settings"]["backend"]["draft_tree"] == 6
    assert "the drafts form a tree of up to 6 tokens (--draft-tree)" in tree.result["deviations"]


@pytest.fixture
def under_way(launch):
    harness = launch(RUN_HARNESS, *SMALL, "--scenario", "SingleStream", "--min-queries", "9999")
    harness.wait_for_rows(1)
    return harness


def test_a_killed_engine_fails_the_run(under_way):
    max(under_way.descendants, key=lambda process: process.memory_info().rss).kill()
    outcome = under_way.finish(15)

    assert (outcome.status, outcome.result["status"]) == (1, "failed")
    assert "engine" in outcome.reasons
    assert outcome.result["requests"]["completed"] >= 1
    assert "Traceback" not in outcome.err


def test_ctrl_c_stops_the_engine_too(under_way):
    os.killpg(under_way.process.pid, signal.SIGINT)
    outcome = under_way.finish(15)

    assert (outcome.status, outcome.result["status"]) == (130, "interrupted")
    assert "Traceback" not in outcome.err
