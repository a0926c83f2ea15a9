"""The available memory follows the lowest limit in force."""

import subprocess
import sys

import pytest

from popjax.utils import host_memory

MEGABYTE = 10**6


@pytest.mark.parametrize(
    ("membership", "mount", "file_names", "no_limit"),
    [
        ("0::/pod/task/unmounted", "", ("memory.max", "memory.current", "inactive_file"), "max"),
        (
            "5:cpu,cpuacct:/\n4:memory:/pod/task/unmounted",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            2**63 - 4096,
        ),
    ],
    ids=["v2", "v1"],
)
def test_lowest_cgroup_headroom_applies(membership, mount, file_names, no_limit, tmp_path, monkeypatch):
    limit_file, usage_file, cache_key = file_names
    for group, limit in ("", 90 * MEGABYTE), ("pod", 50 * MEGABYTE), ("pod/task", no_limit):
        (directory := tmp_path / mount / group).mkdir(exist_ok=True)
        (directory / limit_file).write_text(f"{limit}\n")
        (directory / usage_file).write_text(f"{30 * MEGABYTE}\n")
        (directory / "memory.stat").write_text(f"anon 1\n{cache_key} {4 * MEGABYTE}\n")
    (tmp_path / "membership").write_text(f"{membership}\n")
    monkeypatch.setattr(host_memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_memory, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert host_memory.get_available_bytes() == 24 * MEGABYTE


def test_host_without_cgroups_has_available_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "CGROUP_MEMBERSHIP", tmp_path / "missing")
    assert host_memory.get_available_bytes() > 0


ALLOCATE_AROUND_LIMIT = """
import resource, sys
from popjax.utils.host_memory import get_available_bytes
resource.setrlimit(getattr(resource, sys.argv[1]), (4 * 10**8, resource.RLIM_INFINITY))
available = get_available_bytes()
bytes(available - 10**7)
print("allocated")
bytes(available + 10**7)
"""


@pytest.mark.parametrize("limit_name", ["RLIMIT_DATA", "RLIMIT_AS"])
def test_rlimit_headroom_is_what_can_be_allocated(limit_name):
    command = [sys.executable, "-c", ALLOCATE_AROUND_LIMIT, limit_name]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert process.stdout == "allocated\n"
    assert process.stderr.endswith("MemoryError\n")
