"""Rules for the source that `make lint` cannot check."""

import ast
from collections import Counter
from dataclasses import fields

from harness.execution.fingerprint import _NAMED_IF_SET, NAMED
from loadgen_harness.imports import PACKAGES, ROOT

NOT_IN_THE_FINGERPRINT = {
    "Benchmark": {"description", "dataset", "scenarios", "reference_client"},
    "Request": {"cache_salt", "session"},
}


def test_the_list_of_packages_is_complete():
    found = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    assert found - {"perf", "tests"} == set(PACKAGES)


def test_a_public_class_name_is_defined_once():
    names = Counter(
        node.name
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_someone_has_decided_whether_each_field_changes_the_work():
    """List a new field above. If it changes the work, also give it an optional `_Field`."""
    for kind, names in NAMED.items():
        others = {each.name for each in fields(kind)} - {*names, *_NAMED_IF_SET.get(kind, ())}
        assert others == NOT_IN_THE_FINGERPRINT.get(kind.__name__, set()), kind
