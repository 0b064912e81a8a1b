"""Terminating subprocesses with all their descendants.

Signalling a process group is not enough: ninja starts each compiler in a group of its own, and Windows has none.
"""

import os
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

import psutil

_GRACE_PERIOD_SECONDS = 1.0


def terminate_trees(root_pids: Collection[int], pipe_inodes: Collection[int], session_ids: Collection[int]) -> None:
    """Send SIGTERM, on which compilers delete their temporary files, and SIGKILL after the grace period.

    A process whose parent has exited is found on Linux by its session, or by the pipe that it writes its output to.
    """
    processes: set[psutil.Process] = set()
    try:
        _suspend_trees(_open_processes(root_pids), processes)
        _suspend_trees(_open_processes(_find_orphans(pipe_inodes, session_ids)), processes)
        for process in processes:
            with suppress(psutil.Error):
                process.terminate()
                process.resume()
        deadline = time.monotonic() + _GRACE_PERIOD_SECONDS
        # `psutil.wait_procs` would reap the roots, and `Popen` would then report status 0.
        while any(map(_is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.01)
        survivors = [*filter(_is_alive, processes), *_open_processes(_find_orphans(pipe_inodes, session_ids))]
        _suspend_trees(survivors, processes)
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


def _suspend_trees(roots: Iterable[psutil.Process], suspended: set[psutil.Process]) -> None:
    """Each process is suspended before its children are listed, so that it cannot start another unnoticed."""
    pending = list(roots)
    while pending:
        process = pending.pop()
        suspended.add(process)
        with suppress(psutil.Error):
            process.suspend()
            pending += [child for child in process.children() if child not in suspended]


def _find_orphans(pipe_inodes: Collection[int], session_ids: Collection[int]) -> Iterator[int]:
    if sys.platform == "linux":
        pipe_names = {f"pipe:[{inode}]" for inode in pipe_inodes}
        for pid in set(psutil.pids()) - {os.getpid()}:
            with suppress(OSError):
                outputs = (os.readlink(f"/proc/{pid}/fd/{descriptor}") for descriptor in (1, 2))
                if os.getsid(pid) in session_ids or not pipe_names.isdisjoint(outputs):
                    yield pid


def _open_processes(pids: Iterable[int]) -> Iterator[psutil.Process]:
    for pid in pids:
        with suppress(psutil.Error):
            yield psutil.Process(pid)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
