"""`run --url` against `serve`, with the real model."""

import json

from tests.harness.conftest import command  # noqa: F401
from tests.mtp_engine.server.serving import KEY, SPECULATING


def test_our_own_server_gives_the_text_and_the_record_of_the_local_backend(
    command,  # noqa: F811
    fast,
    tmp_path,
    monkeypatch,
):
    def run(name, *flags):
        sizes = "--samples=3", "--max-new-tokens=20"
        outcome = command(
            "run", "--accuracy", *sizes, "--output-dir", name, *flags, folder=tmp_path / name
        )
        assert outcome.result["requests"]["completed"] == 3, outcome.err
        return outcome

    local = run("local", "--threads=1", *SPECULATING)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    served = run("served", "--url", fast.url)
    info = json.loads(fast.fetch("/server_info")[1])

    def replies(outcome):
        ids = {sample: entry["data"] for sample, entry in outcome.accuracy_log.items()}
        return ids, {row["sample"]: row["text"] for row in outcome.rows}

    assert served.result["backend"] == "mtp-engine"
    assert replies(served) == replies(local)
    assert served.result["speculation"]["tokens_per_step"] > 1
    for key in ("model", "tokens", "accuracy", "speculation", "deviations"):
        assert served.result[key] == local.result[key]
    for option in ("speculative_steps", "draft_head"):  # Deviations are found by these names.
        [endpoint] = served.result["settings"]["backend"]["endpoints"]
        assert endpoint[option] == local.result["settings"]["backend"][option]
    assert info["deviations"]
    assert set(info["deviations"]) <= set(served.result["deviations"])
