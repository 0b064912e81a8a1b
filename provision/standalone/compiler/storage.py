"""Cache directories whose entries are written atomically, and evicted in order of last use."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

ENVIRONMENT_FILE = "environment.json"  # beside the cache directory; it lists the installed packages
_COMPILER_VARIABLE = re.compile(r"PATH|C\w*PATH|(NVCC|GCC)_\w+|(CUDAFE|PTXAS)_FLAGS")
_ABANDONED_SECONDS = 3600


def describe_toolchain(directory: Path, argv: Sequence[str]) -> list[object]:
    """What decides the output of the compiler, besides its arguments and files."""
    variables = {
        name: re.sub(r" --threads=\d+", "", value)
        for name, value in sorted(os.environ.items())
        if _COMPILER_VARIABLE.fullmatch(name)
    }
    packages = directory.with_name(ENVIRONMENT_FILE)
    digest = hashlib.sha256(packages.read_bytes()).hexdigest() if packages.exists() else None
    return [variables, digest, get_file_identity(shutil.which(argv[0]) or argv[0])]


def get_file_identity(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def touch_entry(entry: Path) -> bool:
    """Record a use of `entry`, and return whether it exists."""
    with suppress(FileNotFoundError):
        os.utime(entry)
        return True
    return False


def ensure_entry(entry: Path, generate_files: Callable[[], Mapping[str, str]], max_bytes: int) -> None:
    """Compiles that need the same missing entry wait for the first to generate it."""
    if touch_entry(entry):
        return
    import fcntl

    lock_path = entry.with_suffix(".lock")
    entry.parent.mkdir(parents=True, exist_ok=True)
    with open(lock_path, "w") as lock:
        with suppress(OSError):  # without the lock the work is only repeated
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not touch_entry(entry):
            write_entry(entry, {name: text.encode() for name, text in generate_files().items()}, max_bytes)
    with suppress(FileNotFoundError):
        lock_path.unlink()


def write_entry(entry: Path, files: Mapping[str, bytes], max_bytes: int) -> None:
    with create_entry(entry, max_bytes) as temporary:
        for name, content in files.items():
            (temporary / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary / name).write_bytes(content)


@contextmanager
def create_entry(entry: Path, max_bytes: int) -> Iterator[Path]:
    """Yield a directory that becomes `entry`, unless the block raises an exception."""
    temporary = entry.with_name(f"{entry.name}.{os.getpid()}")
    temporary.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary
        (temporary / "size").write_text(str(sum(path.stat().st_size + 4096 for path in temporary.rglob("*"))))
        with suppress(OSError):  # another compile was first
            temporary.rename(entry)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    evict_entries(entry.parent, max_bytes)


def evict_entries(directory: Path, max_bytes: int) -> None:
    entries = []
    for entry in directory.iterdir():
        with suppress(OSError, ValueError):  # it is being written or evicted
            if entry.suffix and entry.stat().st_mtime < time.time() - _ABANDONED_SECONDS:  # its compile was killed
                shutil.rmtree(entry)
            entries.append((entry.stat().st_mtime, int((entry / "size").read_text()), entry))
    for _, size, entry in sorted(entries, reverse=True):
        max_bytes -= size
        if max_bytes < 0:
            shutil.rmtree(entry, ignore_errors=True)
