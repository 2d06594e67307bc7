"""The servers' metrics and the energy, over a run's time. Every energy source is a stand-in."""

import asyncio
import json
import sys
import time
from array import array
from pathlib import Path

import pynvml
import pytest

from backends import BackendOptions
from backends.http.dialects import dialect_named
from harness.execution import energy
from harness.execution.telemetry import TelemetryRecorder, check_telemetry, record_telemetry
from loadgen_harness.errors import FileError, SetupError
from loadgen_harness.flags import convert_keys
from loadgen_harness.spec import TelemetrySpec
from loadgen_harness.telemetry import TELEMETRY, read_telemetry
from tests.backends.fake_server import SHARED, models, page, serving
from tests.backends.test_server import plain_environment, use  # noqa: F401

STORED = Path(__file__).with_name("old_runs") / "telemetry-1"
NAMES = "running waiting kv_usage preemptions cached_tokens queried_tokens drafted_tokens"


def spec(**flags):
    return TelemetrySpec(**convert_keys(TelemetrySpec, flags, "test"))


def sample(dialect, text):
    return dialect_named(dialect)("m", BackendOptions()).sample(text)


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/recordings")
@pytest.mark.parametrize(
    ("dialect", "file", "values"),
    [
        ("vllm", "vllm-0.33.0-ngram/metrics.response", [0, 0, 0, 0, 128, 1285, 219, 66]),
        ("sglang", "sglang-0.5.23-ngram/metrics.response", [0, 0, 0.01, 0, 158, 1375, 651, 16]),
        ("sglang", "sglang-0.5.23/metrics_before.response", [0, 0, 0, 0, 413, 14504]),
        ("llamacpp", "llama.cpp/metrics.json", [0, 0]),
    ],
)
def test_real_pages_are_read_under_neutral_names(dialect, file, values):
    text = (SHARED / "recordings" / file).read_text("utf-8")
    if file.endswith(".json"):
        text = "".join(json.loads(text)["response"]["chunks"])
    names = [*NAMES.split(), "accepted_tokens"]
    assert sample(dialect, text) == dict(zip(names, values, strict=False))


def test_replicas_are_added_up_and_ranks_and_priorities_are_not():
    lines = [
        'num_running_reqs{dp_rank="0",priority="",tp_rank="0"} 5',
        'num_running_reqs{dp_rank="0",priority="1",tp_rank="0"} 2',
        'num_running_reqs{dp_rank="0",priority="",tp_rank="1"} 5',
        'num_running_reqs{dp_rank="1",priority="",tp_rank="2"} 3',
        "num_running_reqs_offline_batch 100",
        'token_usage{dp_rank="0"} 0.25',
        'token_usage{dp_rank="1"} 0.75',
        "num_queue_reqs NaN",
    ]
    found = sample("sglang", "\n".join(f"sglang:{line}" for line in lines))
    assert (found["running"], found["kv_usage"], found["waiting"]) == (8, 0.5, None)


def record(folder, metrics, readings=0, *, fails=False, **flags):
    """Record a vLLM until each source has been read so many times."""

    async def work(backend):
        server.routes["/metrics"] = metrics
        start = time.monotonic()
        try:
            async with record_telemetry(spec(**flags), backend) as recorder:
                while any(len(poller.times) < readings for poller in recorder.pollers):
                    await asyncio.sleep(0.01)
                if fails:
                    raise InterruptedError
        except InterruptedError:
            assert len(asyncio.all_tasks()) == 1
        recorder.save(folder, start)
        return recorder

    with serving({"/v1/models": models("vllm")}) as server:
        return use(server.url, work=work)[1]


@pytest.mark.parametrize("fails", [False, True])
def test_a_failed_scrape_is_a_gap_and_counters_start_at_zero(tmp_path, fails):
    def reading(n):
        return page(f"vllm:num_requests_running {n}\nvllm:num_preemptions_total {100 + n}\n")

    pages = iter([reading(0), reading(1), page("busy", 503), None, reading(4)])
    recorder = record(
        tmp_path, lambda _: next(pages, reading(4)), 4, fails=fails, metrics_interval=0.01
    )

    [series] = read_telemetry(tmp_path).servers
    assert {name: values[:4] for name, values in series.metrics.items()} == {
        "running": [1, None, None, 4],
        "preemptions": [0, None, None, 3],
    }
    assert series.time_s == sorted(series.time_s)
    assert [(w.code, w[:4]) for w in recorder.warnings()] == [("telemetry", "2 of")]
    assert (recorder.joules(0, 1), recorder.energy_source) == (None, None)


@pytest.mark.parametrize("interval", [0, 1])
def test_a_server_without_metrics_leaves_no_file(tmp_path, interval, capsys):
    recorder = record(tmp_path, page("no", 404), metrics_interval=interval)
    assert (read_telemetry(tmp_path), list(recorder.warnings())) == (None, [])
    assert ("--disable-log-stats" in capsys.readouterr().err) == bool(interval)


def dcgm(*millijoules, node="a"):
    """A page of an exporter whose GPUs each have two MIG instances."""
    layout = (
        'DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{{gpu="{0}",UUID="GPU-{3}{0}",GPU_I_ID="{1}"}} {2}\n'
    )
    rows = ((gpu, part, mj, node) for gpu, mj in enumerate(millijoules) for part in (1, 2))
    return page("# HELP\n" + "".join(layout.format(*row) for row in rows))


def test_dcgm_counts_each_chosen_gpu_once_and_is_sent_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-servers-key")
    monkeypatch.setattr("harness.execution.telemetry._ENERGY_INTERVAL_S", 0.01)
    with serving({}) as exporter:
        exporter.routes["/metrics"] = lambda _: dcgm(*[1000 * len(exporter.seen)] * 3)
        flags = {"dcgm_url": exporter.url[7:], "power_gpus": "0,2", "metrics_interval": 0}
        recorder = record(tmp_path, None, 4, **flags)

    stored = read_telemetry(tmp_path)
    [series] = stored.energy
    assert (stored.energy_source, series.devices) == ("dcgm", ["GPU-a0", "GPU-a2"])
    assert series.joules[:3] == [0, 2, 4]
    assert recorder.joules(series.time_s[0], series.time_s[2]) == pytest.approx(4, rel=0.05)
    assert not any("Authorization" in seen.headers for seen in exporter.seen)


def recorder_of(folder, *nodes):
    """A recorder that has read these joules from each node, one reading a second."""
    recorder = TelemetryRecorder(spec(dcgm_url=[f"node{n}" for n in range(len(nodes))]), None)
    for poller, joules in zip(recorder.pollers, nodes, strict=True):
        poller.times = array("d", range(1000, 1000 + len(joules)))
        poller.columns = {"GPU 0": array("d", joules)}
    recorder.save(folder, 1000)
    return recorder


STEADY = [100 * second for second in range(61)]


@pytest.mark.parametrize(
    ("nodes", "joules"),
    [
        ([STEADY], 5950),
        ([STEADY, STEADY], 11900),
        ([[500 * ((second + 3) // 5) for second in range(61)]], 5950),
        ([[*STEADY[:20], *[float("nan")] * 20, *STEADY[40:]]], 5950),
        ([STEADY, [3000 * ((second + 10) // 30) for second in range(61)]], None),
        ([[*STEADY[:30], *STEADY[:31]]], None),
        ([[7] * 61], None),
    ],
    ids=["steady", "two nodes", "every 5 s", "a gap", "every 30 s", "a reset", "stuck"],
)
def test_the_energy_of_100_watts_is_right_or_unknown(tmp_path, nodes, joules):
    recorder = recorder_of(tmp_path, *nodes)
    assert recorder.joules(0.5, 60) == pytest.approx(joules)
    assert ["--collect-interval" in w for w in recorder.warnings()] == [True] * (joules is None)


def test_a_long_record_is_thinned_and_keeps_its_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.execution.telemetry._MOST_VALUES", 10)
    recorder_of(tmp_path, STEADY)
    [series] = read_telemetry(tmp_path).energy
    assert series.time_s == [1, 14, 27, 40, 53, 60]
    assert series.joules == [0, 1300, 2600, 3900, 5200, 5900]


@pytest.fixture
def powercap(tmp_path, monkeypatch):
    monkeypatch.setattr(energy, "POWERCAP", tmp_path)
    return tmp_path


def test_rapl_counts_packages_and_memory_once_and_across_a_wrap(powercap):
    def set_counters(microjoules):
        for zone, name in zones.items():
            (folder := powercap / f"intel-rapl{zone}").mkdir(exist_ok=True)
            files = {"name": name, "energy_uj": microjoules, "max_energy_range_uj": 10**7}
            for file, value in files.items():
                (folder / file).write_text(f"{value}\n")

    zones = {
        ":0": "package-0",
        ":0:0": "core",
        ":0:1": "dram",
        ":1": "psys",
        "-mmio:0": "package-0",
    }
    set_counters(9_000_000)
    [meter] = energy.open_meters(spec(power="rapl"))
    meter.read()
    set_counters(2_000_000)
    assert meter.read() == {"package-0 (intel-rapl:0)": 3, "dram (intel-rapl:0:1)": 3}

    (powercap / "intel-rapl:0/energy_uj").unlink()
    with pytest.raises(SetupError, match=r"cannot read .*intel-rapl:0/energy_uj"):
        check_telemetry(spec(power="rapl"))


def test_nvml_gives_joules_or_its_own_error(monkeypatch):
    def millijoules(handle):
        if handle == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return 1500

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", millijoules)
    assert energy.open_meters(spec(power="nvml", power_gpus=1))[0].read() == {"GPU 1": 1.5}
    with pytest.raises(SetupError, match="--power nvml: Not Supported"):
        check_telemetry(spec(power="nvml"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"power": "dcgm"}, "needs --dcgm-url"),
        ({"power": "nvml"}, "pip install nvidia-ml-py"),
        ({"power": "rapl"}, "has no CPU package"),
        ({"power": "rapl", "dcgm_url": ["URL"]}, "not allowed with --power rapl"),
        ({"power_gpus": 0}, "--power-gpus needs"),
        ({"metrics_interval": 0.0001}, "--metrics-interval needs 0, or"),
        ({"dcgm_url": ["URL/missing"]}, "cannot read .*/missing"),
        ({"dcgm_url": ["URL/empty"]}, "has no DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"),
        ({"dcgm_url": ["URL", "URL/again"]}, "two exporters report GPU-a0"),
        ({"dcgm_url": ["URL"], "power_gpus": 2}, "has no GPU 2. It has 0, 1"),
        ({"dcgm_url": ["URL?key=secret"]}, "with no key or query$"),
    ],
)
def test_what_cannot_be_read_is_refused(flags, message, powercap, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with serving({"/metrics": dcgm(1, 2), "/again": dcgm(1), "/empty": page("")}) as exporter:
        urls = [url.replace("URL", exporter.url) for url in flags.get("dcgm_url", ())]
        with pytest.raises(SetupError, match=message):
            check_telemetry(spec(**flags | {"dcgm_url": urls or None}))


def test_the_stored_format_is_still_read():
    stored = read_telemetry(STORED)
    assert stored.servers[0].metrics["running"] == [0, None, 4]
    assert (stored.energy_source, stored.energy[0].joules) == ("dcgm", [0, 310.5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "has format 2"),
        ({"servers": [{"url": "u"}]}, "is damaged"),
        ({"servers": [{"url": "u", "time_s": [], "metrics": {"running": [1]}}]}, "lacks a value"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, change, message):
    (tmp_path / TELEMETRY).write_text(json.dumps(change))
    with pytest.raises(FileError, match=f"{TELEMETRY}: {message}"):
        read_telemetry(tmp_path)
