"""Build a small submission that breaks no rule, and edit it."""

import json
import shutil
import struct
from pathlib import Path

from loadgen_harness.benchmarks import ROUNDS, load_benchmark
from submission_checker.descriptions import (
    MEASUREMENT_FIELDS,
    SYSTEM_FIELDS,
    SYSTEM_FIELDS_MAY_BE_EMPTY,
)
from submission_checker.tree import check_tree

DETAIL, SUMMARY = "mlperf_log_detail.txt", "mlperf_log_summary.txt"
REPLIES = "mlperf_log_accuracy.json"
TTFT = "result_first_token_99.00_percentile_latency_ns"
TPOT = "result_time_per_output_token_99.00_percentile_ns"
AUDIT_NOTICE = "Found Audit Config file (audit.config). Overriding TestSettings."
LOADGEN = {"v5.1": "5.1.2", "v6.0": "6.0.9", "v6.1": "6.0.17"}
DROP = object()


def record(key, value, *, error=False, warning=False):
    metadata = {"is_error": error, "is_warning": warning}
    body = {"key": key, "value": value, "time_ms": 0.1, "metadata": metadata}
    return f":::MLLOG {json.dumps(body)}\n"


def reply_log(*replies, kind="i"):
    """Each reply is (ids, first ids or None, token count)."""

    def hexed(ids):
        return struct.pack(f"<{len(ids)}{kind}", *ids).hex().upper()

    entries = [
        {"seq_id": n, "qsl_idx": n, "data": hexed(ids), "token_count": count}
        | ({} if first is None else {"token_data": hexed(first)})
        for n, (ids, first, count) in enumerate(replies)
    ]
    return "[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n"


TRUNCATED = reply_log(([5, 6], [5], 2)) + "\n\n...\n\n" + reply_log(([7, 8], [7], 2))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def append(path, text):
    write(path, path.read_text() + text)


def swap(path, old, new):
    assert old in path.read_text()
    write(path, path.read_text().replace(old, new))


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def edit_json(path, **changes):
    values = json.loads(path.read_text()) | changes
    write(path, json.dumps({key: value for key, value in values.items() if value is not DROP}))


def write_run(folder, values):
    write(folder / DETAIL, "".join(record(key, value) for key, value in values.items()))
    labels = {
        "Scenario ": "effective_scenario",
        "Mode     ": "effective_test_mode",
        "Result is ": "result_validity",
        "Tokens per second": "result_tokens_per_second",
    }
    lines = [f"{label}: {values[key]}\n" for label, key in labels.items() if key in values]
    write(folder / SUMMARY, "".join(lines))


def edit_run(folder, changes=None, **more):
    """Change a run's detail log, and its summary to match."""
    records = (json.loads(line[9:]) for line in (folder / DETAIL).read_text().splitlines())
    values = {each["key"]: each["value"] for each in records} | (changes or {}) | more
    write_run(folder, {key: value for key, value in values.items() if value is not DROP})


class Tree:
    """Paths are spelled out here, so that they are a check on those of the package."""

    def __init__(
        self, root, benchmark="deepseek-r1", version="v6.0", division="closed", scenarios=None
    ):
        self.root, self.version = Path(root), version
        self.benchmark = load_benchmark(str(benchmark), version)
        self.top = self.root / division / "Acme"
        self.system = self.top / "systems/box.json"
        self.source = self.top / ("code" if version == "v5.1" else "src")
        self.results = self.top / "results/box" / self.benchmark.name
        self.offline, self.server = self.results / "Offline", self.results / "Server"
        self.interactive = self.results / "Interactive"
        self.performance = self.server / "performance/run_1"
        self.accuracy = self.server / "accuracy"

        write(self.source / "README.md", "The code.\n")
        write(self.top / "documentation/calibration.md", "None.\n")
        system = dict.fromkeys(SYSTEM_FIELDS, "2") | dict.fromkeys(SYSTEM_FIELDS_MAY_BE_EMPTY, "")
        kind = "edge" if self.benchmark.edge else "datacenter"
        system.update(division=division, submitter="Acme", status="available", system_type=kind)
        write(self.system, json.dumps(system))
        for scenario in scenarios or self.benchmark.scenarios:
            self._add_result(scenario)

    def check(self):
        return check_tree(self.root, self.version)

    def findings(self):
        return {(finding.level, finding.rule) for finding in self.check().findings}

    def _add_result(self, scenario):
        folder = measurements = compliance = self.results / scenario
        name = "measurements.json"
        if self.version == "v5.1":
            below = folder.relative_to(self.top / "results")
            measurements, name = self.top / "measurements" / below, f"box_{scenario}.json"
            compliance = self.top / "compliance" / below
        write(measurements / name, json.dumps(dict.fromkeys(MEASUREMENT_FIELDS, "fp8")))
        write(measurements / "README.md", "How to run it.\n")
        write(measurements / "user.conf", "# Load\n*.Server.target_qps = 2.5\n")

        performance = self._settings(scenario, "PerformanceOnly") | self._figures()
        write_run(folder / "performance/run_1", performance)
        write_run(folder / "accuracy", self._settings(scenario, "AccuracyOnly"))
        benchmark = self.benchmark.for_scenario(scenario)
        write(folder / "accuracy" / REPLIES, TRUNCATED)
        scores = {key: round(low * 1.005, 4) for key, low in benchmark.accuracy_targets.items()}
        scores["gen_num"] = benchmark.for_accuracy().samples
        write(folder / "accuracy/accuracy.txt", f"\nResults\n\n{scores}\n\nhash={'ab' * 32}\n")
        for test in self.benchmark.compliance:
            self._add_test(compliance / test, scenario, performance)

    def _settings(self, scenario, mode):
        benchmark, seeds = self.benchmark.for_scenario(scenario), ROUNDS[self.version]
        samples = benchmark.for_accuracy().samples if mode == "AccuracyOnly" else benchmark.samples
        return {
            "loadgen_version": f"{LOADGEN[self.version]} @ abc",
            "sut_name": "PySUT",
            "qsl_reported_total_count": samples,
            "requested_use_token_latencies": True,
            "requested_server_target_qps": 2.5,
            "requested_server_ttft_latency": 2_000_000_000,
            "requested_min_duration_ms": round(benchmark.min_duration_s * 1000),
            "effective_scenario": scenario.replace("Interactive", "Server"),
            "effective_test_mode": mode,
            "effective_samples_per_query": samples if scenario == "Offline" else 1,
            "effective_target_latency_ns": 0,
            "effective_min_duration_ms": round(benchmark.min_duration_s * 1000),
            "effective_min_query_count": 1 if scenario == "Offline" else samples,
            "effective_qsl_rng_seed": seeds.qsl_rng_seed,
            "effective_sample_index_rng_seed": seeds.sample_index_rng_seed,
            "effective_schedule_rng_seed": seeds.schedule_rng_seed,
            "effective_performance_issue_same": False,
            "effective_performance_sample_count": samples,
            "effective_accuracy_sample_count": samples,
            "effective_sample_concatenate_permutation": True,
        }

    def _figures(self):
        return {
            "result_validity": "VALID",
            "result_min_duration_met": True,
            "early_stopping_met": True,
            "result_query_count": self.benchmark.samples,
            "result_samples_per_second": 7.5,
            "result_completed_samples_per_sec": 6.5,
            "result_qps_without_loadgen_overhead": 0.25,
            "result_tokens_per_second": 1234.5,
            "result_completed_tokens_per_second": 1111.5,
            "result_90.00_percentile_latency_ns": 4_000_000_000,
            "result_99.00_percentile_latency_ns": 1_000_000_000,
            "early_stopping_latency_ss": 100_000_000,
            TTFT: 100_000_000,
            TPOT: 10_000_000,
        }

    def _add_test(self, folder, scenario, performance):
        if folder.name == "TEST06":
            first, verdict = (None, "Skipped") if scenario == "Offline" else ([7], "True")
            write(folder / "accuracy" / REPLIES, reply_log(([7, 300, 41, 1], first, 4)))
            write(
                folder / "verify_accuracy.txt",
                f"First token check pass: {verdict}\nEOS check pass: True\n"
                "Sample length check pass: True\nTEST06 verification complete\n",
            )
            return
        write(folder / "accuracy" / REPLIES, TRUNCATED)
        write_run(folder / "performance/run_1", performance)
        append(folder / "performance/run_1" / DETAIL, record("note", AUDIT_NOTICE, warning=True))
        if folder.name == "TEST01":
            write(folder / "verify_accuracy.txt", "TEST PASS\n")
            write(folder / "verify_performance.txt", "TEST PASS\n")
        elif folder.name == "TEST07":
            write(folder / "verify_accuracy.txt", "Accuracy score: 62.5\nTEST PASS\n")
        else:
            write(folder / "verify_output_len.txt", "Mean output tokens: 1278.20\nTEST PASS\n")
