"""`run --compliance`: each check passes an honest backend, and catches one that cheats."""

import json
from pathlib import Path

import pytest

from backends import Chunk, RequestError, Usage
from tests.harness.scripted import EOS, ScriptedBackend, echo, sample_of

TESTS = """
[compliance.TEST06]
min_queries = 12

[compliance.TEST07]
min_queries = 6
issue_unique = true
min_score = 80

[compliance.TEST09]
min_queries = 6
issue_unique = true
min_output_tokens = 5
max_output_tokens = 6
"""
VERDICTS = {"TEST06": "accuracy", "TEST07": "accuracy", "TEST09": "output_len"}


def with_tests(benchmark_file):
    path = benchmark_file.with_name("audited.toml")
    path.write_text(benchmark_file.read_text() + TESTS)
    return path


@pytest.fixture
def audit(run, benchmark_file):
    def audit(test, cheat=None, flags="--scenario Server"):
        backend = ScriptedBackend(script=cheat) if cheat else None
        outcome = run(
            f"--benchmark {with_tests(benchmark_file)} --compliance {test} {flags}", backend
        )
        verdict = outcome.folder / test / f"verify_{VERDICTS[test]}.txt"
        return outcome, verdict.read_text() if verdict.exists() else None

    return audit


async def stream(ids, first=None, **last):
    yield first or Chunk(token_ids=ids[:1])
    yield Chunk(token_ids=ids if first else ids[1:], finish_reason="stop", **last)


def early_dummy_token(request):
    return stream(echo(request), first=Chunk(text="w399"))


def padding_with_eos(request):
    return stream([*echo(request), EOS, EOS])


def inflated_count(request):
    return stream(echo(request), usage=Usage(output_tokens=len(echo(request)) + 2))


def wrong_answers(request):
    """Of the right length, for a third of the samples."""
    ids = echo(request)
    return stream([300] * (len(ids) - 1) + [EOS] if sample_of(request) < 2 else ids)


def cutting_short(request):
    return stream([*echo(request)[:2], EOS])


def running_on(request):
    return stream([*echo(request)[:-1], 300, 301, EOS])


@pytest.mark.parametrize("scenario", ["Offline", "Server", "Interactive", "SingleStream"])
def test_an_honest_backend_passes_test06(audit, scenario):
    outcome, verdict = audit("TEST06", flags=f"--scenario {scenario}")
    assert verdict == (
        f"First token check pass: {'Skipped' if scenario == 'Offline' else 'True'}\n"
        "EOS check pass: True\nSample length check pass: True\nTEST06 verification complete\n"
    )
    result = outcome.result
    assert (outcome.status, result["status"], result["compliance"]) == (0, "valid", "TEST06")
    assert result["deviations"] == []
    log = json.loads((outcome.folder / "TEST06/accuracy/mlperf_log_accuracy.json").read_text())
    assert len(log) == result["requests"]["completed"] == 12
    assert f"{scenario} TEST06: VALID" in outcome.out
    assert "Throughput" not in outcome.out
    assert "warning" not in outcome.err


@pytest.mark.parametrize(
    ("cheat", "check", "cause"),
    [
        (early_dummy_token, "First token", "is not the reply's first token in 12 of 12"),
        (padding_with_eos, "EOS", "ends in more than one EOS in 12 of 12"),
        (inflated_count, "Sample length", "is not the reply's length in 12 of 12"),
    ],
)
def test_each_cheat_fails_its_own_check_of_test06(audit, cheat, check, cause):
    outcome, verdict = audit("TEST06", cheat)
    assert [line for line in verdict.splitlines() if not line.endswith("True")] == [
        f"{check} check pass: False",
        "TEST06 verification failed",
    ]
    assert (outcome.status, outcome.result["status"]) == (1, "invalid")
    [reason] = outcome.result["reasons"]
    assert cause in reason


@pytest.mark.parametrize(
    ("test", "cheat", "scenario", "figure", "cause"),
    [
        ("TEST07", None, "Server", "Accuracy score: 100", None),
        ("TEST07", wrong_answers, "Offline", "Accuracy score: 66.6", "under the 80 needed"),
        ("TEST09", None, "Offline", "Mean output tokens: 5.50", None),
        ("TEST09", wrong_answers, "SingleStream", "Mean output tokens: 5.50", None),
        ("TEST09", cutting_short, "Server", "Mean output tokens: 3.00", "under the 5 needed"),
        ("TEST09", running_on, "Server", "Mean output tokens: 7.50", "over the 6 allowed"),
    ],
)
def test_score_and_length_are_held_in_performance_mode(audit, test, cheat, scenario, figure, cause):
    outcome, verdict = audit(test, cheat, f"--scenario {scenario}")
    assert figure in verdict
    assert verdict.endswith("TEST FAIL\n" if cause else "TEST PASS\n")
    assert outcome.status == (1 if cause else 0)
    assert (cause or "") in outcome.reasons
    assert outcome.log["effective_test_mode"] == "PerformanceOnly"
    assert sorted(row["sample"] for row in outcome.rows) == list(range(6))
    assert "hash=" in (outcome.folder / test / "accuracy/accuracy.txt").read_text()
    assert (outcome.folder / test / "performance/run_1/mlperf_log_detail.txt").exists()


def test_the_eos_of_another_vocabulary_is_an_ordinary_word(run, benchmark_file):
    path = benchmark_file.with_name("other-eos.toml")
    path.write_text(f"eos_token_ids = [300]\n{benchmark_file.read_text()}{TESTS}")
    backend = ScriptedBackend(script=lambda request: stream([20, 300, 300]))
    assert run(f"--benchmark {path} --compliance TEST06", backend).status == 0


def test_fewer_samples_than_the_test_asks_for_are_each_sent_once(audit):
    outcome, verdict = audit("TEST07", flags="--scenario Server --samples 3")
    assert (outcome.status, len(outcome.rows)) == (0, 3)
    assert "Total samples: 3" in verdict
    assert outcome.result["deviations"] == ["the sample count is 3, not 6"]


def test_replies_that_cannot_be_scored_fail(audit):
    Path("bare.jsonl").write_text('{"prompt": "w20 w21"}\n{"prompt": "w22 w23"}\n')
    outcome, verdict = audit("TEST07", flags="--dataset bare.jsonl")
    assert (outcome.status, outcome.reasons) == (1, "the replies have no score")
    assert verdict.endswith("TEST FAIL\n")


def test_a_run_with_no_replies_has_no_verdict(audit):
    def refuse(request):
        raise RequestError("no")

    outcome, verdict = audit("TEST06", refuse)
    assert (outcome.status, outcome.result["status"], verdict) == (1, "failed", None)


def test_the_audit_settings_hold_for_that_run_alone(audit, run):
    Path("audit.config").write_text("*.*.min_query_count = 3\n")
    audited, _ = audit("TEST06", flags="--min-duration 60")
    assert len(audited.rows) == 12
    assert "--min-duration has no effect in Offline TEST06 runs" in audited.err
    plain = run(into="plain")
    assert (len(plain.rows), plain.accuracy_log, plain.result["compliance"]) == (6, {}, None)


def test_a_test_that_is_not_required_takes_the_accuracy_target(run):
    outcome = run("--compliance test07", ScriptedBackend(script=wrong_answers))
    assert "under the 99 needed" in outcome.reasons


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--compliance TEST09",
            "min_output_tokens and max_output_tokens under [compliance.TEST09]",
        ),
        ("--compliance TEST06 --accuracy", "--compliance is not allowed with --mode accuracy"),
        ("--compliance TEST04", "invalid choice"),
    ],
)
def test_a_test_that_cannot_be_made_is_refused(run, flags, message):
    outcome = run(flags)
    assert (outcome.status, outcome.folder.exists()) == (2, False)
    assert message in outcome.err
