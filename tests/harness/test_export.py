"""`export`: a run's requests as a table, and its result in the JSON of `vllm bench serve`."""

import csv
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

OLD_RUNS = Path(__file__).with_name("old_runs")
RELEASED = OLD_RUNS / "6bc14c2"


def row(sample, scheduled_s, sent_s, first_token_s, done_s, tokens, **more):
    times = {"scheduled_s": scheduled_s, "sent_s": sent_s, "first_token_s": first_token_s}
    counts = {"input_tokens": 10, "output_tokens": tokens}
    ends = {"done_s": done_s, "finish_reason": "stop", "error": None}
    return {"sample": sample} | times | counts | ends | more


ROWS = [
    row(0, 0.0, 0.0, 0.5, 0.9, 2, chunk_gaps_ms=[400]),
    row(2, 1.5, 1.5, 1.8, 1.8, 1, chunk_gaps_ms=[], cached_tokens=8),
    row(1, 1.0, 1.25, 1.35, 2.35, 5, chunk_gaps_ms=[200, 800], chunk_tokens=[1, 3, 1]),
    row(3, 2.0, 2.0, None, 3.25, 0, error="=HYPERLINK(1)\n-x", finish_reason=None),
]


def write_run(folder, rows=ROWS, **changes):
    folder.mkdir()
    result = json.loads((RELEASED / "sweep/concurrency-1/result.json").read_text())
    result["requests"] = {"issued": len(rows), "completed": len(rows), "failed": 0}
    (folder / "result.json").write_text(json.dumps(result | changes))
    (folder / "requests.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in rows))
    return folder


def test_vllms_figures_follow_vllms_definitions(command, tmp_path):
    speculation = {"steps": 2, "tokens_per_step": 1.3, "decode_steps": 20}
    speculation |= {"drafts_by_position": [10, 5], "acceptance_by_position": [0.4, 0.4]}
    folder = write_run(
        tmp_path / "run",
        window={"start_s": 1, "end_s": 2},
        settings={"request_rate": 2.5, "limits": {"ttft_limit_ms": 200}},
        speculation=speculation,
        date="2020-02-03T04:05:06+00:00",
    )
    assert command("export", folder, "--output", "out.json").status == 0

    found = json.loads(Path("out.json").read_text())
    assert found["date"].startswith("2020020")  # In any time zone.
    expected = {
        "request_rate": 2.5,
        "num_prompts": 3,
        "duration": 2,
        "completed": 2,
        "failed": 1,
        "total_input_tokens": 20,
        "output_throughput": 3,
        "total_token_throughput": 13,
        "request_goodput": 0.5,
        "output_lens": [5, 1, 0],
        "ttfts": [0.1, 0.3, 0],
        "queue_times": [0.25, 0, 0],
        "median_ttft_ms": 200,
        "p99_ttft_ms": 298,
        "mean_tpot_ms": 250,
        "mean_itl_ms": 500,
        "std_itl_ms": 300,
        "mean_e2el_ms": 700,
        "max_concurrent_requests": 2,
        "max_output_tokens_per_s": 3,
        "spec_decode_acceptance_rate": 40,
        "spec_decode_acceptance_length": 1.6,
        "spec_decode_per_position_acceptance_rates": [0.4, 0.2],
    }
    assert {key: found[key] for key in expected} == {
        key: pytest.approx(value) for key, value in expected.items()
    }
    assert found["itls"] == [[0.2, 0.8], [], []]


def test_csv_keeps_text_from_running_and_parquet_keeps_it_as_it_is(command, tmp_path):
    folder = write_run(tmp_path / "run")
    for name in ("out.CSV", "out.parquet") * 2:  # An earlier export is replaced.
        assert command("export", folder, "--output", folder / name).status == 0

    with (folder / "out.CSV").open(newline="") as file:
        lines = list(csv.DictReader(file))
    assert [line["error"] for line in lines] == ["", "", "", "'=HYPERLINK(1)\n-x"]
    assert [line["cached_tokens"] for line in lines] == ["", "8", "", ""]
    assert [line["ttft_ms"][:3] for line in lines] == ["500", "300", "350", ""]
    table = pd.read_parquet(folder / "out.parquet")
    assert table.error[3] == ROWS[3]["error"]
    assert (list(table.chunk_gaps_ms[2]), list(table.chunk_tokens[2])) == ([200, 800], [1, 3, 1])


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.json"])
def test_a_reply_may_end_in_half_a_character(command, tmp_path, name):
    folder = write_run(tmp_path / "run", [ROWS[0] | {"text": "@a\ud83d"}], mode="accuracy")
    assert command("export", folder, "--output", name).status == 0
    assert b"@a" in Path(name).read_bytes()


@pytest.mark.parametrize(
    "run", ["6bc14c2/accuracy", "6bc14c2/peak/probe-1", "c8d4b6b/accuracy", "c8d4b6b/performance"]
)
@pytest.mark.parametrize("is_killed", [False, True])
def test_the_runs_of_earlier_releases_are_exported(command, tmp_path, run, is_killed):
    folder = shutil.copytree(OLD_RUNS / run, tmp_path / "run")
    result = json.loads((folder / "result.json").read_text())
    if is_killed:
        (folder / "result.json").unlink()
    for name in ("out.csv", "out.parquet", "out.json"):
        outcome = command("export", folder, "--output", name)
        assert outcome.status == 0

    found, tokens = json.loads(Path("out.json").read_text()), result["tokens"]["output"]
    tables = pd.read_csv("out.csv"), pd.read_parquet("out.parquet")
    assert [table.output_tokens.sum() for table in tables] == [tokens, tokens]
    assert found["total_output_tokens"] == tokens
    assert not [key for key in found if "itl" in key]
    assert ("status is" in outcome.err) == (is_killed or result["status"] != "valid")


def test_a_new_run_is_exported_with_its_chunk_gaps(run, command):
    result = run().result
    assert command("export", "out", "--format=vllm", "--output", "saved").status == 0
    found = json.loads(Path("saved").read_text())
    assert found["mean_itl_ms"] == pytest.approx(result["chunk_gap_ms"]["mean"], abs=0.001)
    assert found["total_input_tokens"] == result["tokens"]["input"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["run", "--output=out.txt"], "Give --format"),
        (["run", "--output=out.csv", "--format=vllm"], "Change its suffix"),
        (["run", "--output=run/result.json"], "is no export"),
        (["run", "--output=run/requests.jsonl", "--format=csv"], "is no export"),
        (["run", "--output=run", "--format=parquet"], "is a folder"),
        (["empty", "--output=out.csv"], "has no requests"),
        ([RELEASED / "sweep", "--output=out.csv"], "sweep/concurrency-1."),
        ([OLD_RUNS / "c8d4b6b", "--output=out.csv"], "c8d4b6b/performance."),
    ],
)
def test_what_cannot_be_exported_is_refused(command, tmp_path, argv, message):
    write_run(tmp_path / "run"), write_run(tmp_path / "empty", [])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    outcome = command("export", *argv)
    assert (outcome.status, message in outcome.err) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
