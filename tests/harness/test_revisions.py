"""The hub's commits in a result, and in the fingerprints."""

import json

import pytest

from harness.execution.fingerprint import differences
from tests.harness.conftest import ROOT
from tests.mtp_engine import tiny
from tests.mtp_engine.server.serving import Server
from tests.mtp_engine.test_hub import NEW, OLD, hub, save_tokenizer  # noqa: F401
from tests.mtp_engine.test_qwen import slow


@pytest.fixture
def two_commits(hub, tmp_path, monkeypatch):  # noqa: F811
    """Qwen3.5 at two commits, whose tokenizers differ. Child processes use this hub too."""
    for commit in (OLD, NEW):
        tiny.save_qwen(hub.root / commit)
        save_tokenizer(hub.root / commit, commit[0])
    settings = {"ENDPOINT": hub.url, "HUB_CACHE": tmp_path / "cache", "HUB_OFFLINE": 0}
    for name, value in settings.items():
        monkeypatch.setenv(f"HF_{name}", str(value))
    yield
    assert not any(NEW in path or "/main" in path for path in hub.asked), hub.asked


@slow
def test_a_revision_reaches_a_run_its_score_and_its_report(two_commits, launch, command, tmp_path):
    row = {"input_ids": [5, 6, 7], "reference": "a5"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    flags = (
        "--model org/model --revision v1 --scenario Offline --dataset rows.jsonl --threads 1 "
        "--max-new-tokens 8 --mode accuracy --runner cpu --draft-vocab-size 50"
    )
    outcome = launch(ROOT / "run_harness.py", *flags.split()).finish(600)
    assert outcome.status == 0, outcome.err
    settings = outcome.result["settings"]["backend"]
    assert (settings["revision"], settings["tokenizer_revision"]) == (OLD, OLD)
    assert settings["draft_head"] == "org/model"
    assert any("among 50 of 101 tokens" in text for text in outcome.result["deviations"])

    (page := outcome.folder / "report.html").unlink()
    for name in ("score", "report"):
        again = command(name, outcome.folder)
        assert again.status == 0, again.err
    assert "a5a6a7" in page.read_text()


@slow
def test_a_revision_reaches_serve(two_commits):
    with Server("--revision=v1", "--runner=cpu", model="org/model") as server:
        reply = server.one(prompt=[5, 6, 7], max_tokens=4, ignore_eos=True)
        assert reply["text"] == "".join(f"a{token}" for token in reply["token_ids"])
        assert OLD in server.fetch("/server_info")[1]


def test_a_fingerprint_from_before_serve_reported_its_commit_still_matches():
    def of(**settings):
        return {"servers' settings": [{"threads": 2} | settings]}

    assert not differences(of(), of(revision=OLD, draft_layers=None))
    assert differences(of(revision=NEW), of(revision=OLD))
    assert differences(of(), of(revision=OLD, threads=4))
