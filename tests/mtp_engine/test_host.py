import os

import pytest

from mtp_engine import host


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000", "memory.max": "4096"},
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "4096",
        },
    ],
)
def test_a_container_limits_cores_and_memory(files, tmp_path):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (host.usable_cores(tmp_path), host.free_memory(tmp_path)) == (1, 4096)


def test_no_quota_is_no_limit(tmp_path):
    unlimited = host.usable_cores(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000")
    assert host.usable_cores(tmp_path) == unlimited


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity masks here")
def test_the_affinity_mask_limits_cores():
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(mask)})
    try:
        assert host.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, mask)
