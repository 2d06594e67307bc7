"""How `make test` shares the tests among its workers, and what all tests need."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SERVER = "mtp_engine/server"
SLOWEST = [
    "mtp_engine/test_real_model.py",
    "mtp_engine/test_families.py",
    SERVER,
    "harness/test_local_backend.py",
    "harness/test_torch_runs.py",
    "harness/test_signals.py",
    "harness/test_llama_server.py",
    "mtp_engine/test_engine.py",
    "mtp_engine/test_heads.py",
]
"""These start first, so that no worker is left alone with one at the end."""


@pytest.fixture(scope="session", autouse=True)
def _own_rounded_weights(tmp_path_factory):
    """Keep the tests' rounded weights out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MTP_ENGINE_CACHE_DIR", str(tmp_path_factory.mktemp("rounded")))
        yield


def group_of(item):
    """A file's tests share its fixtures, and those of a server share that server."""
    file = item.path.relative_to(TESTS).as_posix()
    if file.startswith("real_servers/") and hasattr(item, "callspec"):
        return item.callspec.params.get("server", file)
    return SERVER if file.startswith(f"{SERVER}/") else file


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(group_of(item)))
        places = {group: place for place, group in enumerate(SLOWEST)}
        items.sort(key=lambda item: places.get(group_of(item), len(places)))
