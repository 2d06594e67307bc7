"""Check the files that describe a system, and how a result was measured."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from loadgen_harness.mlperf_files import USER_CONF
from submission_checker.case import Case
from submission_checker.files import entries, is_file, read_bytes, read_object
from submission_checker.findings import Findings, Rule, quoted
from submission_checker.layout import README
from submission_checker.user_conf import check_user_conf

SYSTEM_FIELDS = (
    "division",
    "submitter",
    "status",
    "system_type",
    "system_name",
    "number_of_nodes",
    "host_processor_model_name",
    "host_processors_per_node",
    "host_processor_core_count",
    "host_memory_capacity",
    "host_memory_configuration",
    "host_storage_capacity",
    "host_storage_type",
    "host_networking",
    "host_networking_topology",
    "host_network_card_count",
    "accelerators_per_node",
    "accelerator_model_name",
    "accelerator_memory_capacity",
    "accelerator_memory_configuration",
    "accelerator_host_interconnect",
    "accelerator_interconnect",
    "cooling",
    "framework",
    "operating_system",
    "other_software_stack",
)
SYSTEM_FIELDS_MAY_BE_EMPTY = (
    "host_processor_frequency",
    "host_processor_caches",
    "host_processor_interconnect",
    "accelerator_frequency",
    "accelerator_interconnect_topology",
    "accelerator_on-chip_memories",
    "hw_notes",
    "sw_notes",
    "system_type_detail",
)
NETWORK_FIELDS = (
    "network_type",
    "network_media",
    "network_rate",
    "network_protocol",
    "network_topology",
    "number_connections",
    "nic_loadgen",
    "number_nic_loadgen",
    "net_software_stack_loadgen",
    "nic_sut",
    "number_nic_sut",
    "net_software_stack_sut",
)
MEASUREMENT_FIELDS = (
    "input_data_types",
    "retraining",
    "starting_weights_filename",
    "weight_data_types",
    "weight_transformations",
)
STATUSES = ("available", "preview", "rdi")
SYSTEM_TYPES = ("datacenter", "edge", "datacenter,edge", "edge,datacenter")


FieldProblems = Iterator[tuple[str, str, str]]
"""Each field that is wrong, what was found, and what was expected."""


def system_problems(system: Mapping[str, Any], division: str, submitter: str) -> FieldProblems:
    yield from _unfilled(system, SYSTEM_FIELDS)
    # The official checker asks for the network fields even when `is_network` is "false".
    network = NETWORK_FIELDS if system.get("is_network") else ()
    for name in (*SYSTEM_FIELDS_MAY_BE_EMPTY, *network):
        if name not in system:
            yield name, f"no {name}", 'the field, if only as ""'
    for name, expected in _wrong_values(system, division, submitter):
        yield name, f"{name} = {quoted(system.get(name))}", expected


def is_network(system: Mapping[str, Any]) -> bool:
    return str(system.get("is_network")).lower() == "true"


def _unfilled(values: Mapping[str, Any], names: Iterable[str]) -> FieldProblems:
    for name in names:
        if name not in values:
            yield name, f"no {name}", "a value"
        elif not (value := values[name]):
            expected = '"0" in quotes, since 0 counts as empty' if type(value) is int else "a value"
            yield name, f"{name} = {quoted(value)}", expected


def _wrong_values(
    system: Mapping[str, Any], division: str, submitter: str
) -> Iterator[tuple[str, str]]:
    """Yield each field that has a wrong value, and what it should be."""
    filled = {name: value for name, value in system.items() if value}
    for name, folder in (("division", division), ("submitter", submitter)):
        if name in filled and not _is_among(filled[name], [folder.lower()]):
            yield name, f"{quoted(folder)}, as its folder is named"
    if "status" in filled and not _is_among(filled["status"], STATUSES):
        yield "status", " or ".join(map(repr, STATUSES))
    if "system_type" in filled and filled["system_type"] not in SYSTEM_TYPES:
        yield "system_type", " or ".join(map(repr, SYSTEM_TYPES))
    for name in ("number_of_nodes", "accelerators_per_node"):
        if name in filled and not _is_count(filled[name]):
            yield name, "a whole number"
    if "sw_notes" in filled:  # the summary joins the two
        notes = ("hw_notes", "sw_notes")
        yield from ((name, "text") for name in notes if not isinstance(filled.get(name, ""), str))
    if not isinstance(system.get("is_network"), str | None):
        yield "is_network", '"true" or "false", in quotes'
    elif division != "open" and is_network(system) != (division == "network"):
        yield "is_network", '"true" in the network division, and only there'


def _is_among(value: Any, choices: Iterable[str]) -> bool:
    return isinstance(value, str) and value.lower() in choices


def _is_count(value: Any) -> bool:
    try:
        return 0 <= int(value) < 2**63
    except (ValueError, TypeError, OverflowError):
        return False


def check_measurements(case: Case, *, has_user_conf: bool = True) -> Mapping[str, Any]:
    folder, findings = case.paths.measurements, case.findings
    _read_filled(folder / README, findings, "Write down how to repeat the run")
    remedy = "Add the user.conf of the run"
    if has_user_conf and (conf := _read_filled(folder / USER_CONF, findings, remedy)):
        check_user_conf(case, folder / USER_CONF, conf.decode(errors="replace"))

    path = _find_json(case)
    values = read_object(path, findings, "Describe the weights and the data types in it")
    for name, found, expected in () if values is None else _unfilled(values, MEASUREMENT_FIELDS):
        findings.error(Rule.MEASUREMENTS, path, found, expected, f"Set {name}")
    return values or {}


def _find_json(case: Case) -> Path:
    paths = case.paths
    if case.round.split_tree:
        for path in entries(paths.measurements, case.findings):
            if path.name.startswith(paths.system) and path.suffix == ".json" and is_file(path):
                return path
    return paths.measurements_json


def _read_filled(path: Path, findings: Findings, remedy: str) -> bytes | None:
    data = read_bytes(path, findings, remedy)
    if data == b"":
        findings.error(Rule.MISSING_FILE, path, "an empty file", "some content", remedy)
    return data
