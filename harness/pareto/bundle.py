"""Lay out the reference client's runs as an Endpoints submission."""

import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from harness.pareto.client_runs import is_timed
from harness.pareto.plan import PlannedPoint
from harness.pareto.record import CurveFolder
from harness.results.client_run import read_client_run
from loadgen_harness.client_events import (
    ACCURACY_RESULTS,
    CLIENT_CONFIG,
    SUMMARY,
    nested,
    read_json_object,
    read_yaml_object,
)
from loadgen_harness.console import say, show, warn
from loadgen_harness.errors import SetupError
from loadgen_harness.files import write_lines
from submission_checker import endpoints_bundle, reports

_POWER = "system_power.json"
_NAMES = ("submitter_org_names", "shortened_system_name")
_DISCLOSED = ("division", "model_precision", "link_to_model", "dataset_name", "dataset_link")
_OF_A_POINT = ("speculative_decoding", "nodes_used", "dp_shortfall")
"""The keys of --system that belong in point.yaml alone."""
_SOURCE = "src/reference-client"
_README = """\
# How these runs were made

MLCommons' reference client, `inference-endpoint`, made every run, as driven by
`loadgen-harness pareto --client`. To repeat a point, start the server and run:

    inference-endpoint benchmark from-config --config POINT/config.yaml --mode both

A point without accuracy_results.json takes `--mode perf`. loadgen-harness computed each steady
window from the client's events.
"""


def read_system(path: Path) -> dict[str, Any]:
    """Read --system, and refuse it before the runs if no bundle could be made of it."""
    system = read_json_object(path)
    if missing := [key for key in (*_NAMES, *_DISCLOSED) if not _is_text(system.get(key))]:
        raise SetupError(f"{path}: needs text for {', '.join(missing)}.")
    if system["division"].lower() == "standardized" and not path.with_name(_POWER).is_file():
        warn(f"there is no {_POWER} beside {path}, and the Standardized division needs one")
    return system


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]|^\.", "_", text)


def write_bundle(folder: CurveFolder, system: dict[str, Any]) -> Path:
    """Write the bundle and return its root. Files that the user added to src/ and docs/ stay."""
    plan, record = folder.plan, folder.record
    organization, name = (_file_name(system[key]) for key in _NAMES)
    model = plan.rules.models.get(record.benchmark, _file_name(record.benchmark))
    root = folder.path / "submission" / organization / f"{name}-{model}"
    for readme in (root / _SOURCE / "README.md", root / "docs" / "README.md"):
        readme.parent.mkdir(parents=True, exist_ok=True)
        if not readme.exists():
            write_lines([_README], readme)
    results = root / "results" / name
    tps = {each.folder: _whole_run_tps(folder.path / each.folder) for each in record.points}
    for planned, point in zip(plan.points, record.points, strict=True):
        run, target = folder.path / point.folder, results / model / point.folder
        target.mkdir(parents=True, exist_ok=True)
        for file in (CLIENT_CONFIG, SUMMARY, ACCURACY_RESULTS):
            if (run / file).is_file():
                shutil.copy(run / file, target)
        described = {key: value for key, value in system.items() if key not in _OF_A_POINT} | {
            "max_supported_concurrency": record.max_concurrency,
            "tps_utilization": round(tps[point.folder] / max(tps.values()), 4),
        }
        write_lines([json.dumps(described, indent=2)], target / "system_desc.json")
        declared = _declaration(folder, planned, system) | {"model_name": model}
        write_lines([yaml.safe_dump(declared, sort_keys=False)], target / "point.yaml")
    if plan.spec.system and (power := plan.spec.system.with_name(_POWER)).is_file():
        shutil.copy(power, results)
    return root


def _whole_run_tps(run: Path) -> float:
    """Compute the throughput as the official checker does, which knows no window."""
    summary = read_json_object(run / SUMMARY)
    return float(1e9 * summary["output_sequence_lengths"]["total"] / summary["duration_ns"])


def _declaration(
    folder: CurveFolder, point: PlannedPoint, system: dict[str, Any]
) -> dict[str, Any]:
    """Make a point.yaml. Its window follows the rules, whatever --duration was."""
    rules, run = folder.plan.rules, folder.path / point.folder
    config = read_yaml_object(run / CLIENT_CONFIG)
    runtime, is_offline = nested(config, "settings", "runtime"), point.offline == "dedicated"
    dataset = next(filter(is_timed, config["datasets"]))
    declared = {
        "concurrency": point.concurrency,
        "region": "submitters_choice" if is_offline else point.region,
        "offline": point.offline,
        "dataset": str(dataset.get("name")).partition("::")[0],
        "runtime_settings": {
            "load_pattern": nested(config, "settings", "load_pattern", "type"),
            "min_duration_ms": nested(runtime, "min_duration_ms") or 0,
            "stream_all_chunks": bool(nested(config, "settings", "client", "stream_all_chunks")),
            "runtime": {
                "scheduler_rng_seed": nested(runtime, "scheduler_random_seed"),
                "sample_index_rng_seed": nested(runtime, "dataloader_random_seed"),
                "model_seed": nested(config, "model_params", "seed"),
            },
        },
        "warmup": dict.fromkeys(
            ("duration_s", "requests_issued", "requests_completed", "concurrency"), 0
        )
        | {"data_source": "none"},
        **{key: system[key] for key in (*_DISCLOSED, *_OF_A_POINT) if key in system},
        "max_supported_concurrency": folder.record.max_concurrency,
        "dataset_type": "Accuracy + Performance" if point.has_accuracy else "Performance",
        "seed_set": rules.seed_set,
        "target_cohort": rules.cohort,
        "shared_src": _SOURCE,
        "shared_docs": "docs",
    }
    if steady := read_client_run(run, rules.window_s)[0].steady_state:
        # The official checker would take the length of a plateau that is too short for the run's.
        block = asdict(steady) | {"window": steady.steady_window and asdict(steady.steady_window)}
        declared["steady_state"] = {key: value for key, value in block.items() if value}
    return declared


def check_bundle_of(folder: CurveFolder) -> bool:
    """Print the findings of MLCommons' checker, if installed, and return whether none fail."""
    bundle = folder.path / str(folder.record.bundle)
    say(f"Bundle: {bundle}")
    try:
        report = endpoints_bundle.check_bundles(bundle, folder.plan.spec.endpoints_checker)
    except SetupError as error:
        warn(f"the bundle is not checked: {error} Then run `loadgen-harness check` on it")
        return not folder.plan.spec.endpoints_checker
    show(reports.as_text(report))
    return report.passed()
