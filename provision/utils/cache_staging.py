"""Lets several installs use a package cache at once, and `cache prune` only when none does.

Each install holds the lock of its own staging directory. The area's lock is held only to list those and to change
shared entries. Exclusive locks alone are used, since they also work on NFS and on Windows.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from provision.utils.cache_paths import get_cache_path, get_lock_path, list_cache_entries
from provision.utils.events import Listener
from provision.utils.files import acquire_file_lock, remove_tree

_DESCRIPTIONS = {"conda": "the conda package cache", "uv": "the wheel cache"}
_LOCK_NAME = ".staging.lock"


@contextmanager
def open_staging_directory(
    area: str, listener: Listener, on_abandoned: Callable[[Path], None] | None = None
) -> Iterator[Path]:
    """Yield a private directory on the file system of `area`."""
    directory = get_cache_path("downloads") / f".fetching-{area}_{os.urandom(6).hex()}"
    with ExitStack() as stack:
        with lock_area(area, listener, on_abandoned):
            stack.callback(remove_tree, directory, ignore_errors=True)
            stack.enter_context(
                acquire_file_lock(directory / _LOCK_NAME, _DESCRIPTIONS[area], listener, with_children=True)
            )
        yield directory


@contextmanager
def lock_area(
    area: str, listener: Listener, on_abandoned: Callable[[Path], None] | None = None
) -> Iterator[list[Path]]:
    """Yield the staging directories that are in use. No other is opened until the block exits."""
    import filelock

    with acquire_file_lock(get_lock_path(get_cache_path(area)), _DESCRIPTIONS[area], listener):
        active = []
        for directory in list_cache_entries("downloads"):
            if directory.name.startswith(f".fetching-{area}_"):
                try:
                    with suppress(FileNotFoundError), filelock.FileLock(directory / _LOCK_NAME, blocking=False):
                        pass
                except filelock.Timeout:
                    active.append(directory)
                else:  # its process was killed
                    if on_abandoned:
                        on_abandoned(directory)
                    remove_tree(directory, ignore_errors=True)
        yield active


@contextmanager
def lock_idle_area(area: str, listener: Listener) -> Iterator[None]:
    """Wait until no install uses `area`."""
    while True:
        with lock_area(area, listener) as active:
            if not active:
                yield
                return
        with suppress(FileNotFoundError), acquire_file_lock(active[0] / _LOCK_NAME, _DESCRIPTIONS[area], listener):
            pass
