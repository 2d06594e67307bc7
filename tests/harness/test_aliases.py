"""Command lines of MLPerf's reference implementations, `vllm bench serve` and aiperf."""

import pytest

from harness.cli.parser import build_parser
from loadgen_harness.config import make_spec


def parse(flags, command="run"):
    args = build_parser().parse_args([command, *flags.split()])
    return make_spec(args.spec, vars(args), args.config)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--mode interactive --accuracy --input-file d.pkl --num-samples 4 --log-dir o",
            "--scenario Interactive --mode accuracy --dataset d.pkl --samples 4 --output-dir o",
        ),
        (
            "--model-path m --dataset-path d --total-sample-count 4 --output-log-dir o",
            "--model m --dataset d --samples 4 --output-dir o",
        ),
        (
            "--scenario Server --lg-model-name llama2-70b-interactive --batch-size 8",
            "--scenario Interactive --benchmark llama2-70b --max-batch-size 8",
        ),
        ("--scenario offline --mode Offline --max-samples 4", "--samples 4"),
        ("--server-url http://127.0.0.1:1", "--url http://127.0.0.1:1"),
        ("--api-server http://127.0.0.1:1", "--url http://127.0.0.1:1"),
    ],
)
def test_they_mean_the_same(theirs, ours):
    assert parse(theirs) == parse(ours)


def test_a_flag_without_effect_says_so(capsys):
    assert parse("--vllm --tensor-parallel-size 8") == parse("")
    warned = [line.split()[1] for line in capsys.readouterr().err.splitlines()]
    assert warned == ["--vllm", "--tensor-parallel-size"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--scenario Server --mode offline", "two scenarios, Offline and Server"),
        ("--audit-conf audit.config", "--audit-conf is not supported"),
        ("--generation-config g.json", "--generation-config is not supported"),
        ("--concurrency 8", "`loadgen-harness bench` has a closed loop"),
        ("--total-sample-count 0", "--total-sample-count: needs a whole number"),
    ],
)
def test_what_would_measure_something_else_is_refused(run, flags, complaint):
    outcome = run(flags)
    assert (outcome.status, outcome.folder.exists()) == (2, False)
    assert complaint in outcome.err


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--base-url http://h --num-prompts 9 --random-input-len 8 --random-output-len 7 "
            "--random-prefix-len 6 --goodput ttft:500 e2el:900 --endpoint /v1/chat/completions",
            "--url http://h --requests 9 --isl 8 --osl 7 --shared-prefix-len 6 "
            "--ttft-limit-ms 500 --latency-limit-ms 900 --api chat",
        ),
        (
            "-m m --input-file t --fixed-schedule --synthesis-speedup-ratio 2 --endpoint-type chat "
            "--conversation-turn-delay-mean 250 --benchmark-duration 3",
            "--model m --dataset t --replay --speedup 2 --api chat --think-time 0.25 --duration 3",
        ),
    ],
)
def test_the_peers_flags_mean_the_same_in_bench(theirs, ours):
    assert parse(theirs, "bench") == parse(ours, "bench")


def test_vllms_closed_loop_is_ours():
    for flags in ("--max-concurrency 8", "--max-concurrency 8 --request-rate inf"):
        assert parse(flags, "bench").users == 8
    assert parse("--max-concurrency 8 --request-rate 2", "bench").users is None
