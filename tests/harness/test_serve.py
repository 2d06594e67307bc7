"""`run --url` against `serve`, with the real model."""

import json

from tests.mtp_engine.server.serving import Server

ENGINE = "--speculative-steps=3", "--max-batch-size=4"


def test_our_own_server_gives_the_text_and_the_record_of_the_local_backend(
    command, tmp_path, monkeypatch
):
    def run(name, *flags):
        sizes = "--samples=3", "--max-new-tokens=20"
        outcome = command(
            "run", "--accuracy", *sizes, "--output-dir", name, *flags, folder=tmp_path / name
        )
        assert outcome.result["requests"]["completed"] == 3, outcome.err
        return outcome

    local = run("local", "--threads=1", *ENGINE)
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Server(*ENGINE, api_key="sesame") as server:
        served = run("served", "--url", server.url)
        info = json.loads(server.fetch("/server_info")[1])

    def replies(outcome):
        ids = {sample: entry["data"] for sample, entry in outcome.accuracy_log.items()}
        return ids, {row["sample"]: row["text"] for row in outcome.rows}

    assert served.result["backend"] == "mtp-engine"
    assert replies(served) == replies(local)
    assert served.result["speculation"]["tokens_per_step"] > 1
    for key in ("model", "tokens", "accuracy", "speculation", "deviations"):
        assert served.result[key] == local.result[key]
    assert info["deviations"]
    assert set(info["deviations"]) <= set(served.result["deviations"])
