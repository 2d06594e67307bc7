"""The Python API, and users' own files beside ours, with a plug-in backend on real LoadGen."""

import asyncio
import inspect
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import loadgen_harness as lh
from tests.harness.conftest import ROOT, is_running

OLD = Path(__file__).with_name("old_runs")
ECHO = OLD / "6bc14c2/echo.py"


@pytest.fixture
def tiny(benchmark_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"benchmark": benchmark_file, "backend": ECHO}


def python(*argv, **env):
    env = os.environ | {"PYTHONPATH": str(ROOT)} | env
    return subprocess.run(
        [sys.executable, *map(str, argv)], env=env, capture_output=True, text=True
    )


def test_a_run_in_a_running_event_loop_gives_typed_results(tiny, capsys):
    async def notebook_cell():
        return lh.run(scenario="Offline", mode="both", samples=np.int64(6), **tiny)

    result = asyncio.run(notebook_cell())

    stored = json.loads((result.folder / "performance/result.json").read_text())
    assert (result.status, result.accuracy["exact_match"]) == ("valid", 100)
    assert (result.tokens_per_s, result.ttft_ms.p99) == (
        stored["tokens_per_s"],
        stored["ttft_ms"]["p99"],
    )
    table = result.requests
    assert len(table) == result.request_counts.completed == 6
    assert table.ttft_ms.max() == pytest.approx(result.ttft_ms.max)
    assert table.tpot_ms.mean() == pytest.approx(result.tpot_ms.mean)
    assert list(table.latency_ms) == pytest.approx(list(1000 * (table.done_s - table.scheduled_s)))
    assert "w10 w11" in set(result.accuracy_run.requests.text)
    assert lh.load(result.folder) == result
    assert "Offline performance: VALID" in capsys.readouterr().err


def test_a_sweep_in_a_thread_takes_a_config_file(tiny, capsys):
    Path("c.toml").write_text("concurrency = [9]\nmin_queries = 6")
    with ThreadPoolExecutor() as pool:
        swept = pool.submit(
            lh.sweep, config="c.toml", concurrency=range(1, 3), quiet=True, **tiny
        ).result()

    assert (swept.status, list(swept.levels.concurrency)) == ("valid", [1, 2])
    assert list(swept.levels.ttft_ms_p99) == [point.ttft_ms.p99 for point in swept.points]
    level = lh.load(swept.folder / swept.points[1].folder)
    assert (level.deviations, level.settings["concurrency"]) == ([], 2)
    assert lh.load(swept.folder) == swept
    assert capsys.readouterr() == ("", "")


def test_an_invalid_run_is_a_result(tiny):
    result = lh.run(scenario="Server", min_queries=6, quiet=True, **tiny)

    assert (result.status, [each.code for each in result.reasons]) == (
        "invalid",
        ["too_few_requests"],
    )
    stored = json.loads((result.folder / "result.json").read_text())
    assert {"code": "too_few_requests", "text": stored["reasons"][0]} in stored["findings"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"sampels": 1}, "`sampels` is not a key of this command; did you mean `samples`"),
        ({"samples": 0}, "`samples` needs a whole number"),
        ({"dataset": "absent.jsonl"}, "absent.jsonl: no such file"),
        ({"backend": "crash.py"}, r"(?s)ended with status 9\..*\nlast words"),
    ],
)
def test_what_cannot_start_raises(tiny, flags, complaint):
    Path("crash.py").write_text("import os\nprint('last words', flush=True)\nos._exit(9)")
    with pytest.raises(lh.Error, match=complaint):
        lh.run(**tiny | flags)
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("folder", "kind", "status"),
    [
        ("c8d4b6b", lh.Result, "valid"),
        ("6bc14c2/accuracy", lh.Result, "interrupted"),
        ("6bc14c2/missed-target/result.json", lh.Result, "invalid"),
        ("6bc14c2/sweep", lh.SweepResult, "interrupted"),
        ("6bc14c2/peak", lh.PeakResult, "interrupted"),
    ],
)
def test_a_folder_of_any_release_loads(folder, kind, status):
    result = lh.load(OLD / folder)

    assert (type(result), result.status) == (kind, status)
    if kind is lh.Result:
        assert result.requests.tpot_ms.count() == result.request_counts.completed


def test_a_folder_without_a_run_raises(tmp_path):
    with pytest.raises(lh.Error, match="holds no result"):
        lh.load(tmp_path)


CALLER = """
import os, signal, sys
def state():
    return dict(os.environ), os.getcwd(), sys.path[:], sys.meta_path[:], signal.getsignal(2)
before = state()
import loadgen_harness as lh
assert lh.run(benchmark=sys.argv[1], backend=sys.argv[2]).status == "valid"
assert state() == before
assert not {"pandas", "torch", "transformers", "harness", "dataset"} & sys.modules.keys()
import dataset
assert dataset.OWNER == "user"
"""
PLUG_IN = """
import torch

import dataset
from echo import Echo

assert dataset.OWNER == "user" and torch.ones(1).item() == 1

def make_backend(options):
    import late
    return Echo()
"""


@pytest.fixture
def namesakes(tiny):
    """A working folder whose files have the names of our packages."""
    Path("benchmarks").mkdir()
    for name in ("dataset.py", "harness.py", "accuracy.py", "benchmarks/__init__.py"):
        Path(name).write_text("OWNER = 'user'")


def test_the_caller_is_left_as_it_was_and_keeps_its_own_modules(tiny, namesakes):
    done = python("-c", CALLER, tiny["benchmark"], ECHO)

    assert done.returncode == 0, done.stderr


def test_the_commands_work_beside_the_users_files(tiny, namesakes):
    script = Path(sysconfig.get_path("scripts"), "loadgen-harness")
    flags = ["--benchmark", tiny["benchmark"], "--backend", ECHO, "--mode", "both"]
    done = python(script, "run", *flags, PYTHONPATH=f".{os.pathsep}{ROOT}")
    assert done.returncode == 0, done.stderr

    assert "smollm2-135m" in python("-m", "loadgen_harness", "benchmarks").stdout
    Path("tree").mkdir()
    checked = python("-m", "submission_checker", "--input", "tree")
    assert (checked.returncode, checked.stderr) == (1, "")


def test_a_plug_in_imports_torch_and_the_files_beside_it(tiny):
    Path("plug").mkdir()
    shutil.copy(ECHO, "plug")
    for name, text in {"mine": PLUG_IN, "dataset": "OWNER = 'user'", "late": ""}.items():
        Path(f"plug/{name}.py").write_text(text)

    assert lh.run(**tiny | {"backend": "plug/mine.py"}, mode="accuracy").status == "valid"


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_a_run_stops_with_its_caller_and_is_saved(tiny, signum):
    call = "import loadgen_harness as lh, sys; lh.run(benchmark=sys.argv[1], backend=sys.argv[2], "
    call += "scenario='SingleStream', min_queries=10**6, output_dir='out')"
    caller = psutil.Popen(
        [sys.executable, "-c", call, tiny["benchmark"], ECHO],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (Path("out/requests.jsonl").exists() and Path("out/requests.jsonl").stat().st_size):
        assert caller.poll() is None
        time.sleep(0.02)
    children = caller.children(recursive=True)
    caller.send_signal(signum)
    _, printed = caller.communicate(timeout=120)
    deadline = time.monotonic() + 120
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.02)

    assert lh.load("out").status == "interrupted"
    assert ("KeyboardInterrupt" in printed) == (signum == signal.SIGINT)


def test_a_tilde_is_the_home_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    home.mkdir()
    shutil.copy(ECHO, home)
    (home / "c.toml").write_text('backend = "~/echo.py"')
    result = lh.run(config="~/c.toml", benchmark=tiny["benchmark"], output_dir="~/out")

    assert (result.folder, lh.load("~/out")) == (home / "out", result)
    assert pickle.loads(pickle.dumps(result)) == result


def test_the_flags_are_in_the_signatures():
    run, sweep = (inspect.signature(each).parameters.keys() for each in (lh.run, lh.sweep))

    assert run & sweep >= {"config", "quiet", "url", "max_new_tokens"}
    assert "concurrency" in sweep - run


def test_a_backends_deviation_keeps_its_code(tiny):
    deviations = 'deviations=[Finding("speculation", "drafts"), "other"], name='
    source = ECHO.read_text().replace("name=", deviations)
    Path("mine.py").write_text(f"from loadgen_harness import Finding\n{source}")
    result = lh.run(**tiny | {"backend": "mine.py"})

    assert [each.code for each in result.deviations] == ["speculation", "backend"]
