"""Detecting changes to cached files, made directly or through a hard link, before an environment receives them."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from provision.utils.cache_paths import get_cache_path
from provision.utils.files import write_atomically


def compute_fingerprint(paths: Iterable[str]) -> str | None:
    """Changes when a file is written to. None when one is missing."""
    try:
        states = [(status.st_size, status.st_mtime_ns) for status in map(os.lstat, paths)]
    except OSError:
        return None
    return hashlib.sha256(repr(states).encode()).hexdigest()


def walk_files(directory: str | Path) -> Iterator[str]:
    """Everything but real directories, in a stable order."""
    with os.scandir(directory) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from walk_files(entry.path)
        else:
            yield entry.path


def read_fingerprint(package_hash: str) -> str | None:
    """The fingerprint of a package's files at their last successful verification."""
    try:
        return _get_fingerprint_path(package_hash).read_text()
    except FileNotFoundError:
        return None


def write_fingerprint(package_hash: str, value: str | None) -> None:
    if value:
        write_atomically(_get_fingerprint_path(package_hash), value)
    else:
        _get_fingerprint_path(package_hash).unlink(missing_ok=True)


def _get_fingerprint_path(package_hash: str) -> Path:
    return get_cache_path("seals") / package_hash
