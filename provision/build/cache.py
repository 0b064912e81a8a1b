"""The wheel cache, shared between environments, and the build directories."""

import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from provision.utils.cache_paths import get_cache_path, get_lock_path
from provision.utils.events import Listener, ignore_event
from provision.utils.files import acquire_file_lock, compute_digest, hash_file, replace_atomically, write_atomically

ENTRY_FILE = "entry.json"
PROVENANCE_FILE = "provision.json"  # in a wheel's `.dist-info`


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    """The inputs of a wheel. A copy inside the wheel lets another machine check compatibility."""

    name: str
    parts: dict[str, str]
    inputs: dict[str, str]  # see `inputs.py`
    device_code: str
    compiled: bool
    unobserved: str | None = None  # a program of the build whose inputs are unknown


class CachedWheel(Provenance, frozen=True, kw_only=True):
    file: str
    sha256: str
    loads: dict[str, str] = {}  # digest of an environment's packages -> result of the load test

    @property
    def key(self) -> str:
        return compute_wheel_key(self.parts)

    @property
    def path(self) -> Path:
        return get_wheel_cache_directory() / self.key / Path(self.file).name


def compute_wheel_key(parts: dict[str, str]) -> str:
    return compute_digest(parts)[:32]


def get_wheel_cache_directory() -> Path:
    return get_cache_path("built-wheels")


def get_build_root() -> Path:
    return get_cache_path("builds").resolve()


def get_log_path(name: str, key: str) -> Path:
    return get_cache_path("logs") / f"{name}-{key[:8]}.log"


def find_cached_wheel(key: str) -> CachedWheel | None:
    """Return the wheel for `key`, or None if it is missing or corrupt."""
    entry = _read_entry(get_wheel_cache_directory() / key)
    if entry is None or entry.key != key or not entry.path.is_file() or hash_file(entry.path) != entry.sha256:
        return None
    return entry


def store_wheel(provenance: Provenance, wheel: Path) -> CachedWheel:
    entry = CachedWheel(**msgspec.structs.asdict(provenance), file=wheel.name, sha256=hash_file(wheel))
    for stale_file in entry.path.parent.glob(".*.tmp"):
        stale_file.unlink()
    with replace_atomically(entry.path) as temporary:
        shutil.copyfile(wheel, temporary)
    write_entry(entry)
    return entry


def read_provenance(wheel: Path) -> Provenance | None:
    """None unless provision built `wheel`."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            member = next(name for name in archive.namelist() if name.endswith(f".dist-info/{PROVENANCE_FILE}"))
            return msgspec.json.decode(archive.read(member), type=Provenance)
    except (StopIteration, zipfile.BadZipFile, msgspec.DecodeError):
        return None


def import_wheel(wheel: Path) -> CachedWheel | None:
    """Add a wheel that provision built on another machine to the cache."""
    if not (provenance := read_provenance(wheel)):
        return None
    with lock_cache_directory(
        get_wheel_cache_directory() / compute_wheel_key(provenance.parts), provenance.name, ignore_event
    ) as directory:
        entry = find_cached_wheel(directory.name)
        return entry if entry and entry.sha256 == hash_file(wheel) else store_wheel(provenance, wheel)


def write_entry(entry: CachedWheel) -> None:
    write_atomically(entry.path.with_name(ENTRY_FILE), msgspec.json.encode(entry))


def list_cached_wheels() -> list[CachedWheel]:
    entries = (_read_entry(directory) for directory in get_wheel_cache_directory().glob("*/"))
    return sorted((entry for entry in entries if entry and entry.path.is_file()), key=lambda entry: entry.file)


@contextmanager
def lock_cache_directory(directory: Path, description: str, listener: Listener) -> Iterator[Path]:
    """Lock a cache directory against other builds and `prune`, and update its last-use time."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    # Compilers inherit the lock, so that one that survives a SIGKILL of this process cannot write into the next build.
    with acquire_file_lock(get_lock_path(directory), description, listener, with_children=True):
        directory.mkdir(exist_ok=True)
        os.utime(directory)
        yield directory


def _read_entry(directory: Path) -> CachedWheel | None:
    try:
        return msgspec.json.decode((directory / ENTRY_FILE).read_bytes(), type=CachedWheel)
    except (OSError, msgspec.DecodeError):
        return None
