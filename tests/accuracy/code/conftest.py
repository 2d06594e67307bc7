import json
from pathlib import Path

import pytest

from accuracy.code.sandbox import best_sandbox

SHARED = Path(__file__).resolve().parents[4] / "shared"


@pytest.fixture(scope="session")
def sandbox():
    return best_sandbox()


@pytest.fixture(scope="session")
def shared():
    if not SHARED.exists():
        pytest.skip("needs the reference data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def oracle(shared):
    def rows(task):
        lines = (shared / "oracle" / f"{task}.jsonl").read_bytes().splitlines()
        return [json.loads(line) for line in lines]

    return rows
