"""The hub's commits in a result, and in the fingerprints."""

import json

from harness.execution.fingerprint import differences
from tests.harness.conftest import ROOT
from tests.mtp_engine import tiny
from tests.mtp_engine.test_hub import NEW, OLD, hub, save_tokenizer  # noqa: F401
from tests.mtp_engine.test_qwen import slow


@slow
def test_a_run_on_qwen_records_the_commits_of_its_revision(hub, launch, tmp_path, monkeypatch):  # noqa: F811
    for commit in (OLD, NEW):
        tiny.save_qwen(hub.root / commit)
        save_tokenizer(hub.root / commit, commit[0])
    for name, value in {
        "ENDPOINT": hub.url,
        "HUB_CACHE": tmp_path / "cache",
        "HUB_OFFLINE": 0,
    }.items():
        monkeypatch.setenv(f"HF_{name}", str(value))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": [5, 6, 7]}))
    flags = (
        "--model org/model --revision v1 --scenario Offline --dataset rows.jsonl --threads 1 "
        "--max-new-tokens 8 --ignore-eos --min-duration 0 --min-queries 2 --runner cpu "
        "--draft-vocab-size 50"
    )
    outcome = launch(ROOT / "run_harness.py", *flags.split()).finish(600)
    assert outcome.status == 0, outcome.err
    settings = outcome.result["settings"]["backend"]
    assert (settings["revision"], settings["tokenizer_revision"]) == (OLD, OLD)
    assert settings["draft_head"] == "org/model"
    assert any("among 50 of 101 tokens" in text for text in outcome.result["deviations"])
    assert not any(NEW in path or "/main" in path for path in hub.asked), hub.asked


def test_a_fingerprint_from_before_serve_reported_its_commit_still_matches():
    def of(**settings):
        return {"servers' settings": [{"threads": 2} | settings]}

    assert not differences(of(), of(revision=OLD, draft_layers=None))
    assert differences(of(revision=NEW), of(revision=OLD))
    assert differences(of(), of(revision=OLD, threads=4))
