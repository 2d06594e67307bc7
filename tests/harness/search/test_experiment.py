"""`sweep --vary` and `--repeats`: the combinations, the order, the answer and losslessness."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from msgspec import structs

import loadgen_harness as lh
from backends import BackendError, Chunk, DraftCounts, RequestError
from backends.local import LocalBackend
from harness.cli import commands
from harness.compare.repeats import mean_interval
from harness.config.variants import combine, read_varied
from harness.execution import execute
from harness.execution.bench_run import BenchRun
from harness.search import series
from harness.search.lossless import GreedyReplies
from loadgen_harness.config import make_spec
from loadgen_harness.errors import SetupError
from loadgen_harness.flags import convert_keys
from loadgen_harness.spec import SweepSpec
from loadgen_harness.stored import read_json
from tests.harness.scripted import ScriptedBackend, echo, pause, sample_of

STORED = Path(__file__).parents[1] / "old_runs" / "experiment-1"
WRONG = 399
SPEEDS = {0: {1: 100, 2: 200, 4: 400}, 1: {1: 130, 2: 240, 4: 400}, 3: {1: 160, 2: 242, 4: 300}}
"""Tokens a second, by the number of drafts and the concurrency."""


@dataclass
class Drafting(ScriptedBackend):
    """Accepts a wrong draft as the third token of each sample in `wrong_in`."""

    steps: int = 0
    wrong_in: tuple = ()
    lookup: bool | None = None
    drafts: int = 4

    async def start(self):
        settings = {} if self.lookup is None else {"prompt_lookup": self.lookup}
        return replace(await super().start(), speculative_steps=self.steps, settings=settings)

    async def _echo(self, request):
        first, *rest = echo(request)
        if self.steps and sample_of(request) in self.wrong_in:
            rest[1] = WRONG
        counts = DraftCounts(
            decode_steps=1 if self.drafts else len(rest),
            drafted=[self.drafts] * self.steps,
            accepted=[3, 2, 1][: self.steps],
        )
        yield Chunk(token_ids=[first])
        yield Chunk(token_ids=rest, finish_reason="stop", drafts=counts if self.steps else None)


@dataclass
class WithLogprobs(Drafting):
    gap: float | None = 5.0

    async def top_logprobs(self, input_ids):
        if self.gap is None:
            raise RequestError("logprobs are switched off")
        return {input_ids[-1] + 1: -1.0, WRONG: -1.0 - self.gap}


@pytest.fixture
def experiment(command, benchmark_file, tmp_path, monkeypatch):
    """Run one without its sweeps' reports. `started` lists the spec of each backend."""
    for module in (execute, series):
        monkeypatch.setattr(module, "report_after_run", lambda folder: None)

    def experiment(flags, kind=Drafting, into="out", **fields):
        def make(plan):
            experiment.started.append(plan.spec)
            return kind(steps=plan.spec.speculative_steps or 0, **fields)

        experiment.started = []
        monkeypatch.setattr(commands, "make_backend", make)
        argv = ["sweep", "--benchmark", benchmark_file, "--output-dir", into, "--concurrency=1"]
        return command(*argv, "--requests=6", *shlex.split(flags), folder=tmp_path / into)

    return experiment


@pytest.fixture
def speeds(monkeypatch):
    """Set each run's throughput from `SPEEDS`, times the next of `factors`."""
    judged, factors = BenchRun.judged, []

    def with_speed(run):
        speed = SPEEDS[run.info.speculative_steps][run.bench.spec.concurrency]
        return structs.replace(judged(run), tokens_per_s=speed * (factors.pop(0) if factors else 1))

    monkeypatch.setattr(BenchRun, "judged", with_speed)
    return factors


@pytest.fixture
def port():
    """A port that is ours, and on which nothing answers."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


def codes(findings):
    return [each.code for each in findings]


def test_speculation_ends_with_an_answer(experiment, speeds):
    # The machine slows from one repeat to the next, and 3 drafts are 2% off in two of them.
    speeds += [1] * 6 + [1.02] * 3 + [0.8 / 1.02] * 3 + [0.8] * 6 + [0.5] * 9
    outcome = experiment("--vary speculative-steps=0,1,3 --repeats 3 --concurrency 1,2,4")

    result = lh.load(outcome.folder)
    plain, one, three = result.variants
    assert (outcome.status, result.status) == (0, "valid")
    assert [int(name[18]) for name in result.order] == [0, 1, 3, 3, 1, 0, 0, 1, 3]
    assert [spec.speculative_steps for spec in experiment.started] == [0, 1, 3, 1, 0, 1, 3]
    assert {spec.prompt_lookup for spec in experiment.started} == {False}
    assert "Prompt lookup is off" in outcome.err

    gain = three.levels[0].ratios["tokens_per_s"]
    assert (gain.ratio, gain.verdict, gain.repeats) == (pytest.approx(1.6), "better", 3)
    assert gain.interval == pytest.approx((1.5232, 1.6807), abs=1e-4)
    assert plain.levels[0].figures["tokens_per_s"].mean == pytest.approx(100 * 0.4 ** (1 / 3))
    assert three.levels[0].acceptance_by_position == pytest.approx([0.75, 0.5, 0.25])
    assert [(each.pays_up_to, each.loses_from) for each in (one, three)] == [(2, None), (2, 4)]
    assert [(best.variant, best.as_good) for best in result.best] == [
        (three.name, []),
        (three.name, [one.name]),
        (plain.name, [one.name]),
    ]
    assert (three.lossless.verdict, three.lossless.replies) == ("identical", 6)
    assert three.lossless.tokens == sum(range(3, 9))
    text = " ".join(outcome.out.split())
    assert "1.60x (1.52 to 1.68) at concurrency 1. It pays up to 2, and is worse at 4." in text
    assert result.levels["speculative-steps"].tolist() == list("000111333")
    assert lh.load(outcome.folder / three.name / "repeat-2").points[2].concurrency == 4


@pytest.mark.parametrize(
    ("kind", "fields", "verdict", "said"),
    [
        (WithLogprobs, {}, "lossy", "2 of 6 greedy replies differ by more than rounding"),
        (WithLogprobs, {"gap": 0.1}, "near ties", "the largest gap in logprobs is 0.1,"),
        (WithLogprobs, {"gap": -5}, "undecided", "the baseline's own token is not the likeliest"),
        (WithLogprobs, {"gap": None}, "undecided", "logprobs are switched off"),
        (Drafting, {}, "undecided", "the backend gives no logprobs"),
    ],
)
def test_a_wrong_draft_is_told_from_a_near_tie(experiment, speeds, kind, fields, verdict, said):
    outcome = experiment(
        "--vary speculative-steps=3,0 --repeats 2", kind, wrong_in=(2, 4), **fields
    )

    result = lh.load(outcome.folder)
    check, is_lossy = result.variants[0].lossless, verdict == "lossy"
    assert (check.verdict, check.baseline) == (verdict, "speculative-steps-0")
    assert [(d.sample, d.position, d.expected, d.got) for d in check.divergences] == [
        (2, 2, "w14", "w399"),
        (4, 2, "w16", "w399"),
    ]
    assert said in check.summary
    assert said in outcome.out
    assert (outcome.status, codes(result.reasons)) == ((1, ["lossy"]) if is_lossy else (0, []))
    assert ("lossless_unproven" in codes(result.warnings)) == (verdict == "undecided")
    assert result.best[0].variant == f"speculative-steps-{0 if is_lossy else 3}"


@pytest.mark.skipif(not os.environ.get("CI"), reason="slow; CI=true runs it")
def test_the_engine_is_lossless_until_it_accepts_wrong_drafts(command, tmp_path, monkeypatch):
    generate = LocalBackend.generate

    async def sometimes_wrong(self, request):
        """With 2 drafts, take a wrong fourth token for prompts of even length, and go on."""
        if steps[-1] != 2 or len(request.input_ids) % 2:
            async for chunk in generate(self, request):
                yield chunk
            return
        chunks = generate(self, replace(request, max_new_tokens=3))
        start = [*[token async for chunk in chunks for token in chunk.token_ids], WRONG]
        yield Chunk(token_ids=start)
        rest = replace(request, input_ids=[*request.input_ids, *start], max_new_tokens=4)
        async for chunk in generate(self, rest):
            yield chunk

    def make(plan, make_backend=commands.make_backend):
        steps.append(plan.spec.speculative_steps)
        return make_backend(plan)

    steps = []
    monkeypatch.setattr(LocalBackend, "generate", sometimes_wrong)
    monkeypatch.setattr(commands, "make_backend", make)
    flags = "--concurrency 2 --samples 4 --requests 4 --max-new-tokens 8 --threads 1 --device cpu"
    outcome = command("sweep", "--vary=speculative-steps=0,2,3", "--output-dir=out", *flags.split())

    _, broken, sound = lh.load(tmp_path / "out").variants
    assert (sound.lossless.verdict, sound.lossless.tokens > 16) == ("identical", True)
    assert (sound.prompt_lookup, sound.levels[0].tokens_per_step > 1) == (False, True)
    assert (outcome.status, broken.lossless.verdict) == (1, "lossy")
    assert {(each.kind, each.position) for each in broken.lossless.divergences} == {("fault", 3)}


def test_replies_without_a_draft_prove_nothing(experiment):
    outcome = experiment("--vary speculative-steps=0,3", drafts=0)

    check = lh.load(outcome.folder).variants[1].lossless
    assert (check.verdict, "no token was drafted" in check.summary) == ("undecided", True)
    assert "With one repeat" in outcome.out


def test_prompt_lookup_that_comes_with_a_variant_is_pointed_out(experiment):
    def kind(steps):
        return Drafting(steps=steps, lookup=bool(steps))

    outcome = experiment("--vary speculative-steps=0,3", kind)

    assert "prompt_lookup" in codes(lh.load(outcome.folder).warnings)


def test_a_backend_is_restarted_only_for_its_own_flags(experiment):
    outcome = experiment("--vary threads=1,2 --vary max_new_tokens=12,16")

    result = lh.load(outcome.folder)
    assert [spec.threads for spec in experiment.started] == [1, 2]
    assert [each.baseline for each in result.variants] == [
        *(None, "threads-1_max-new-tokens-12"),
        *(None, "threads-1_max-new-tokens-16"),
    ]
    assert codes(result.warnings).count("no_effect") == 2  # This backend has no threads.
    assert not list(outcome.folder.rglob("replies.json"))


def test_a_variant_that_fails_is_made_up_for_by_resuming(experiment):
    class Broken(Drafting):
        async def start(self):
            raise BackendError("out of memory")

    flags = "--vary speculative-steps=0,1,3"
    first = experiment(flags, lambda steps: (Broken if steps == 1 else Drafting)(steps=steps))
    result = lh.load(first.folder)
    assert (first.status, result.reasons) == (1, ["speculative-steps=1: out of memory"])
    assert [len(each.levels) for each in result.variants] == [1, 0, 1]

    for changed in ("--vary speculative-steps=0,1,2", f"{flags} --threads 1", f"{flags} --seed 1"):
        refused = experiment(f"{changed} --resume")
        assert (refused.status, experiment.started) == (2, [])
        assert "cannot be resumed" in refused.err
    assert "--resume continues" in experiment(flags).err

    assert experiment(f"{flags} --resume").status == 0
    assert [spec.speculative_steps for spec in experiment.started] == [1]
    assert lh.load(first.folder).variants[1].lossless.verdict == "identical"
    assert (experiment(f"{flags} --resume").status, experiment.started) == (0, [])
    assert experiment(f"{flags} --resume --repeats 2").status == 0
    assert [spec.speculative_steps for spec in experiment.started] == [3, 1, 0]


def test_an_experiment_that_cannot_start_leaves_nothing(experiment):
    outcome = experiment("--repeats 2", context_length=4)

    assert (outcome.status, outcome.folder.exists()) == (2, False)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--vary threads", "needs FLAG=A,B"),
        ("--vary threads=1", "two or more values"),
        ("--vary threads=1,x", "a value of --threads needs a whole number"),
        ("--vary threads=1,01", "a value twice"),
        ("--vary thread=1,2", "did you mean"),
        ("--vary tp=1,2", "needs {tp} in --launch"),
        ("--vary isl=8,9 --vary input-len=4,5", "twice"),
        ("--vary concurrency=1,2", "Give --concurrency"),
        ("--vary ttft-limit-ms=1,2", "the same for the whole experiment"),
        ("--vary threads=1,2 --threads 1", "both given and varied"),
        ("--vary 'extra-body={\"a\":1,{}'", "unclosed bracket"),
        ("--vary top-p=0.5,0.9", "no effect in greedy decoding"),
        ("--vary threads=1,2 --url http://127.0.0.1:PORT", "put {threads} in --launch"),
        ("--vary speculative-steps=0,3 --url http://127.0.0.1:PORT", "only declares"),
        ("--vary 'k=a b,c' --launch 'sh -c \"x --port PORT {k}\"'", "could take for code"),
        ("--lossless-prompts 4", "needs --vary"),
    ],
)
def test_a_bad_experiment_is_refused_before_anything_starts(experiment, port, flags, said):
    outcome = experiment(flags.replace("PORT", str(port)))

    assert (outcome.status, experiment.started, outcome.folder.exists()) == (2, [], False)
    assert said in outcome.err


def specs_of(config=None, **flags):
    spec = make_spec(SweepSpec, convert_keys(SweepSpec, flags, "test"), config)
    return [each.spec for each in combine(spec, read_varied(spec))]


@pytest.mark.parametrize(
    ("vary", "key", "values"),
    [
        ('extra-body={"a":[1,2],"b":"},"}, {}', "extra_body", [{"a": [1, 2], "b": "},"}, {}]),
        ('system-prompt="Be brief, please",Hi', "system_prompt", ["Be brief, please", "Hi"]),
        ("--draft-layers=[1,2],3", "draft_layers", [(1, 2), (3,)]),
        ("url=http://[::1]:8,http://b.test:2", "url", [("http://[::1]:8",), ("http://b.test:2",)]),
        ("isl=8,4-16", "input_len", [8, "4-16"]),
        ("prefix-cache=off,true", "prefix_cache", [False, True]),
        ({"extra_body": [{"a": 1, "b": 2}, {}]}, "extra_body", [{"a": 1, "b": 2}, {}]),
        ({"ignore_eos": [False, True]}, "ignore_eos", [False, True]),
    ],
)
def test_values_are_read_as_their_flag_reads_them(vary, key, values):
    assert [getattr(spec, key) for spec in specs_of(vary=vary)] == values


def test_a_placeholder_s_value_is_never_shell_code(tmp_path):
    values = ["a b; touch x", '{"k": "it\'s $(touch x) `touch x` $HOME \\\\"}', "*", "{v}"]
    launch = """printf '%s\\0' {v} 'a"{v}' "b'{v}" "${v}" {w}"""

    for spec, value in zip(specs_of(vary={"v": values}, launch=launch), values, strict=True):
        done = subprocess.run(spec.launch, shell=True, cwd=tmp_path, capture_output=True, text=True)
        assert done.stdout.split("\0") == [value, f'a"{value}', f"b'{value}", "", "{w}", ""]
    assert not list(tmp_path.iterdir())
    assert specs_of(vary="v=,-x", launch="a {v} b")[0].launch == "a  b"


def test_paths_start_at_the_config_file(tmp_path):
    (tmp_path / "a.toml").write_text('[vary]\ndataset = ["a.csv", "b,c.csv"]')

    found = [spec.dataset for spec in specs_of(tmp_path / "a.toml")]
    assert found == [str(tmp_path / "a.csv"), str(tmp_path / "b,c.csv")]


def test_a_launched_server_is_restarted_only_for_its_command(
    experiment, benchmark_file, tmp_path, port
):
    wait = shlex.join([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
    launch = shlex.quote(f"echo {{k}} >> starts; exec {wait} --port {port}")

    class Waiting(Drafting):
        async def start(self):
            while len(starts()) < 1 + (len(experiment.started) > 2):
                await pause(0.01)
            return await super().start()

    def starts():
        return file.read_text().split() if (file := tmp_path / "starts").exists() else []

    keys = "header=X-Key=first-secret,X-Key=second-secret"
    flags = f"--tokenizer {benchmark_file.with_name('model')} --launch {launch}"
    outcome = experiment(f"{flags} --vary k=a,b --vary {keys}", Waiting)

    assert (outcome.status, starts(), len(experiment.started)) == (0, ["a", "b"], 4)
    files = [path for path in outcome.folder.rglob("*") if path.is_file()]
    texts = [outcome.out, outcome.err, *map(str, files), *(path.read_text() for path in files)]
    assert not [text for text in texts if "first-secret" in text or "second-secret" in text]
    with pytest.raises(SetupError, match="in place of a secret"):
        specs_of(outcome.folder / "config.toml")


def test_few_repeats_get_student_s_exact_interval():
    assert mean_interval([5]) is None
    assert mean_interval([100, 101]) == pytest.approx((94.343, 107.056), abs=1e-3)


def test_the_gate_uses_the_repeats(experiment, command, speeds, tmp_path):
    speeds += [1, 1.01, 0.99, 0.8, 0.81, 0.8, 0.6, 1.1, 0.85]
    for name in ("main", "slow", "noisy"):
        assert experiment("--repeats 3", into=name).status == 0

    def throughput(name):
        outcome = command("compare", "main", name, "--fail-on-regression=5", "--json=gate.json")
        assert "geometric means of 3 repeats" in outcome.out
        checks = json.loads((tmp_path / "gate.json").read_text())["checks"]
        return [each["outcome"] for each in checks if each["name"] == "Output tokens/s"]

    assert (throughput("slow"), throughput("noisy")) == (["failed"], ["unproven"])
    assert "such as main/repeat-1." in command("compare", "main", "slow/repeat-1").err
    for name in ("main", "slow"):
        shutil.rmtree(tmp_path / name / "repeat-3")
    assert "too wide" in command("compare", "main", "slow", "--fail-on-regression=5").err


def test_a_stored_experiment_opens(command, tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "stored")

    result = lh.load(folder)
    assert (type(result), result.repeats) == (lh.ExperimentResult, 3)
    assert result.variants[-1].lossless.verdict == "identical"
    assert len(read_json(folder / "speculative-steps-0/replies.json", GreedyReplies).replies) == 4
    assert set(result.ratios.repeats) == {3}
    assert command("report", folder).status == 0
    assert "Speculation experiment" in (folder / "report.html").read_text()
    refused = command("compare", "stored", "stored")
    assert (refused.status, "such as stored/speculative-steps-0." in refused.err) == (2, True)
