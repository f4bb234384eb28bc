"""The memory available to this process, including the cgroup limit of a login node, job or container."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# Keyed by controller: cgroup v1 mounts each controller in a subdirectory, and v2 leaves the name empty.
LIMIT_FILES = {"memory": ("memory.limit_in_bytes",), "": ("memory.max", "memory.high")}


def get_memory_limit_gib() -> float:
    """Return the minimum of the physical memory and all cgroup limits, in GiB."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical_bytes, *_read_cgroup_limits()]) / 2**30


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the limits in bytes of this process's cgroup and its ancestors, which SLURM and systemd set."""
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if CGROUP_MEMBERSHIP_FILE.exists() else ():
        _, controller, cgroup_name = line.split(":", 2)
        leaf_cgroup = Path(cgroup_name.lstrip("/"))
        for cgroup in (leaf_cgroup, *leaf_cgroup.parents):
            for name in LIMIT_FILES.get(controller, ()):
                with suppress(OSError, ValueError):  # not set for this cgroup, or "max"
                    yield int((CGROUP_ROOT / controller / cgroup / name).read_text())
