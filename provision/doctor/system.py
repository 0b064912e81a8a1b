"""The operating system, its disk and its memory."""

import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress

from provision.compat.stack import Stack
from provision.doctor.results import (
    find_conflicts,
    make_compatibility_check,
    make_failed_check,
    make_passed_check,
    make_skipped_check,
)
from provision.explain import get_generic_fix
from provision.host.machine import Machine, count_usable_cores
from provision.host.resources import GIB, get_available_memory, get_job_count
from provision.utils.cache_paths import get_cache_root
from provision.utils.checks import Check
from provision.utils.files import find_existing_ancestor
from provision.utils.platforms import PLATFORMS

# Less than these does not compile one file that includes torch's headers.
_MIN_DISK_BYTES = GIB // 2
_MIN_MEMORY_BYTES = GIB
_GIB_PER_COMPILER = 4


def check_system(machine: Machine, cuda: str | None) -> Iterator[Check]:
    name = f"{platform.system()} {platform.release()}"
    with suppress(OSError):
        name = f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {name}"
    detail = f"{name}, {machine.platform}" + (f", glibc {machine.glibc}" if machine.glibc else "")
    if machine.platform in PLATFORMS:
        yield make_compatibility_check("system", detail, find_conflicts(Stack(cuda=cuda, glibc=machine.glibc)))
    else:
        yield make_failed_check("system", f"CUDA does not run on {detail}", f"use one of {', '.join(PLATFORMS)}")
    yield _check_disk()
    yield _check_memory()


def _check_disk() -> Check:
    temporary, cache = tempfile.gettempdir(), find_existing_ancestor(get_cache_root())
    free, for_cache = (shutil.disk_usage(directory).free for directory in (temporary, cache))
    detail = f"{free / GIB:.1f} GiB free in {temporary}, where builds work; {for_cache / GIB:.1f} GiB in {cache}"
    return (
        make_failed_check("disk", detail, get_generic_fix("disk-full"))
        if free < _MIN_DISK_BYTES
        else make_passed_check("disk", detail)
    )


def _check_memory() -> Check:
    cores, available = count_usable_cores(), get_available_memory()
    if available is None:
        return make_skipped_check("memory", f"{cores} cores; this system does not say how much memory is available")
    detail = f"{available / GIB:.1f} GiB available, {cores} cores"
    if available < _MIN_MEMORY_BYTES:
        return make_failed_check("memory", detail, "free some memory, or raise the limit of this job or container")
    if (jobs := get_job_count(_GIB_PER_COMPILER)) < cores:
        return make_passed_check(
            "memory", detail, f"`export MAX_JOBS={jobs}`, since builds start a compiler on every core"
        )
    return make_passed_check("memory", detail)
