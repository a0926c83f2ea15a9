"""The memory that this process can still allocate, under every limit in force."""

import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""By controller name, which is empty in cgroup v2: the limit, the usage, and the key of the file cache."""


def get_available_bytes() -> int:
    """Returns the least headroom under the host's RAM, `ulimit -d`, `ulimit -v` and the cgroup limits."""
    headrooms = [psutil.virtual_memory().available, *_read_cgroup_headrooms()]
    for limit_id, usage_field in (resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms"):
        if (limit := resource.getrlimit(limit_id)[0]) != resource.RLIM_INFINITY:
            headrooms.append(limit - getattr(psutil.Process().memory_info(), usage_field, 0))
    return max(0, min(headrooms))


def _read_cgroup_headrooms() -> Iterator[int]:
    """Yields the headroom of this process's cgroup and of each ancestor that has a memory limit.

    The inactive file cache counts as headroom, as the kernel reclaims it before it enforces the limit.
    """
    for line in CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else ():
        _, controller, group_name = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit_file, usage_file, cache_key = CGROUP_FILES[controller]
        group_path = Path(group_name.lstrip("/"))
        for ancestor in group_path, *group_path.parents:
            directory = CGROUP_ROOT / controller / ancestor
            try:
                limit, usage = (int((directory / name).read_text()) for name in (limit_file, usage_file))
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # A container mounts only its own group; no limit reads "max".
                continue
            yield limit - usage + int(statistics.get(cache_key, 0))
