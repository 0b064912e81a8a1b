"""How many compilers this machine can run at once, inside a container's limits too."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from provision.host.machine import count_usable_cores

GIB = 1 << 30


def get_job_count(memory_gib: float, root: Path = Path("/")) -> int:
    """At least one. The user's `MAX_JOBS` can lower it."""
    limits = [
        count_usable_cores(),
        *_read_cpu_quotas(root),
    ]
    if (free := get_available_memory(root)) is not None:
        limits.append(int(free / GIB / memory_gib))
    if (max_jobs := os.environ.get("MAX_JOBS", "")).isdecimal() and int(max_jobs):
        limits.append(int(max_jobs))
    return max(1, min(limits))


def get_available_memory(root: Path = Path("/")) -> int | None:
    """In bytes, within a container's limit. None where the system does not say."""
    if os.name == "nt":
        import psutil

        return psutil.virtual_memory().available
    return min(_read_memory_limits(root), default=None)


def _read_cpu_quotas(root: Path) -> Iterator[int]:
    for group in _list_cgroups(root, "cpu"):
        argv = (
            _read_optional_file(group / "cpu.max")
            or _read_optional_file(group / "cpu.cfs_quota_us") + _read_optional_file(group / "cpu.cfs_period_us")
        ).split()
        if len(argv) == 2 and argv[0].isdecimal():
            yield math.ceil(int(argv[0]) / int(argv[1]))


def _read_memory_limits(root: Path) -> Iterator[int]:
    if available := re.search(r"MemAvailable:\s+(\d+) kB", _read_optional_file(root / "proc/meminfo")):
        yield int(available[1]) * 1024
    for group in _list_cgroups(root, "memory"):
        limit = (
            _read_optional_file(group / "memory.max") or _read_optional_file(group / "memory.limit_in_bytes")
        ).strip()
        if limit.isdecimal():
            # Not the usage, which counts cached files, and is at the limit after any large install.
            used = re.search(r"^(?:anon|total_rss) (\d+)", _read_optional_file(group / "memory.stat"), re.MULTILINE)
            yield int(limit) - (int(used[1]) if used else 0)


def _list_cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, of version 2 or 1: each one's limit holds."""
    for line in _read_optional_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_path = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (cgroup_path, *cgroup_path.parents))


def _read_optional_file(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""
