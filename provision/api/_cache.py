"""`provision cache`: report cache sizes and delete unused entries."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from pathlib import Path

import msgspec
from packaging.utils import canonicalize_name

from provision.build import cache
from provision.environment.model import read_installed_environment
from provision.environment.registry import Registration, collect_live_environments
from provision.utils.cache_paths import (
    CACHE_AREAS,
    PRIVATE_DIRECTORY,
    get_cache_path,
    get_cache_root,
    get_lock_path,
    has_legacy_cache,
    list_cache_entries,
)
from provision.utils.cache_staging import lock_idle_area
from provision.utils.errors import InputError
from provision.utils.events import Listener, Notice, ignore_event, report_step
from provision.utils.files import remove_tree

DEFAULT_DAYS = 30


class Usage(msgspec.Struct, frozen=True, kw_only=True):
    """Sizes in bytes. `shared` is the part that is hard-linked into environments, so deleting it frees nothing."""

    size: int
    shared: int


class WheelInfo(msgspec.Struct, frozen=True, kw_only=True):
    file: str
    size: int
    architectures: str
    path: str


class CacheInfo(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    caches: dict[str, Usage]
    built_wheels: tuple[WheelInfo, ...]


def cache_info() -> CacheInfo:
    root = get_cache_root()
    wheels = tuple(
        WheelInfo(
            file=wheel.file,
            size=wheel.path.stat().st_size,
            architectures=wheel.parts["architectures"],
            path=str(wheel.path),
        )
        for wheel in cache.list_cached_wheels()
    )
    directories: dict[str, list[Path]] = {}
    for area in CACHE_AREAS.values():
        if area.category:
            directories.setdefault(area.category, []).append(root / area.path)
    usage = {category: _measure_usage(paths) for category, paths in directories.items()}
    return CacheInfo(path=str(root), caches=usage, built_wheels=wheels)


def prune_caches(days: float = DEFAULT_DAYS, listener: Listener = ignore_event) -> dict[str, int]:
    """Delete entries that no environment needs and that are unused for `days`. Return the freed bytes by cache."""
    if not days >= 0:
        raise InputError(f"`{days:g}` is not a number of days", "give 0 or more")
    limit, before = time.time() - days * 86400, cache_info()
    environments = collect_live_environments()
    _prune_builds(limit, environments)
    for path in (*list_cache_entries("probes"), *list_cache_entries("repodata")):
        if path.suffix != ".lock" and _is_unused(path, limit):
            _delete_path(path)
    _prune_conda_packages(limit, {stem for entry in environments.values() for stem in entry.conda_stems}, listener)
    _prune_wheels(limit, list(environments.values()), listener)
    _report_legacy_cache(listener)
    after = cache_info()
    return {kind: max(0, usage.size - after.caches[kind].size) for kind, usage in before.caches.items()}


def _prune_builds(limit: float, environments: Mapping[Path, Registration]) -> None:
    """Delete the wheels, work directories, sources and logs that nothing needs, uses now or used since `limit`."""
    import filelock

    source_ids = {source_id for entry in environments.values() for source_id in entry.source_ids}
    required_entries: dict[str, Set[str]] = {
        "built-wheels": {key for prefix in environments for key in _read_wheel_keys(prefix)},
        "git": source_ids,
        "sdists": source_ids,
    }
    for area in ("built-wheels", "builds", "packs", "git", "sdists", "archives"):
        for directory in list_cache_entries(area):
            if directory.name in required_entries.get(area, ()):
                continue
            with (
                suppress(filelock.Timeout, FileNotFoundError),
                filelock.FileLock(get_lock_path(directory), blocking=False),
            ):
                if directory.stat().st_mtime <= limit:
                    _delete_path(directory)
    for solution in list_cache_entries("solutions"):
        if solution.stat().st_mtime <= limit:
            solution.unlink(missing_ok=True)
    building = {directory.name.rpartition("-")[0] for directory in list_cache_entries("builds")}
    for log in list_cache_entries("logs"):
        if log.stat().st_mtime <= limit and log.stem.rpartition("-")[0] not in building:
            log.unlink(missing_ok=True)


def _read_wheel_keys(prefix: Path) -> list[str]:
    """The cache keys of the extensions in `prefix`. `provision build` changes them without changing the lock."""
    from provision.build.installed import ExtensionRegistry

    with suppress(PermissionError):
        if environment := read_installed_environment(prefix):
            extensions = ExtensionRegistry(msgspec.structs.replace(environment, prefix=prefix))
            return [cache.compute_wheel_key(extension.built.parts) for extension in extensions.installed.values()]
    return []


def _prune_conda_packages(limit: float, required_stems: Set[str], listener: Listener) -> None:
    if not get_cache_path("conda").is_dir():
        return
    with lock_idle_area("conda", listener):
        for package in list_cache_entries("conda"):
            is_package = package.name.startswith(".") or (package / "info").is_dir()
            if is_package and package.name not in required_stems and _is_unused(package, limit):
                # Renamed like an incomplete rattler download, so that a kill leaves no partial package.
                _delete_path(package.rename(package.with_name(f".{package.name}-{os.urandom(3).hex()}")))


def _prune_wheels(limit: float, registrations: list[Registration], listener: Listener) -> None:
    """Only uv may modify its cache, and it deletes by name, so a name is deleted once all its versions are unused."""
    from provision.pypi.installer import clear_uv_file_store
    from provision.pypi.uv import make_resource_error, run_uv

    if not (directory := get_cache_path("uv")).is_dir():
        return
    required_names = {canonicalize_name(name) for entry in registrations for name in entry.wheel_names}
    required_hashes = {package_hash for entry in registrations for package_hash in entry.package_hashes}
    with lock_idle_area("uv", listener):
        clear_uv_file_store()  # otherwise every file would appear linked into an environment
        # uv links identical files of different wheels to each other.
        link_counts = Counter(status.st_ino for status in _stat_files(directory))
        unused: dict[str, bool] = {}
        for info in directory.glob("archive-v*/*/*.dist-info"):
            if (name := canonicalize_name(info.name.partition("-")[0])) not in required_names:
                unused[name] = unused.get(name, True) and _is_unused(info.parent, limit, link_counts)
    names = [name for name, is_unused in unused.items() if is_unused]
    if names:  # a fingerprint marks a wheel as cached; the remaining wheels get a new one at their next use
        for seal in list_cache_entries("seals"):
            if seal.name not in required_hashes:
                _delete_path(seal)
    for arguments in ([["clean", *names]] if names else []) + [["prune"]]:
        if not (result := run_uv(["cache", *arguments])).ok:
            raise make_resource_error("prune the wheel cache", result)


def _report_legacy_cache(listener: Listener) -> None:
    root = get_cache_root()
    if root.name == PRIVATE_DIRECTORY and has_legacy_cache(root.parent):
        text = f"`{root.parent}` also holds an earlier release's cache, which is never pruned"
        listener(Notice(text=f"{text}; only its subdirectory `{root.name}` is in use"))


def _is_unused(path: Path, limit: float, link_counts: Mapping[int, int] | None = None) -> bool:
    """Linking a file into an environment, and unlinking it, both set its status-change time.

    `link_counts` has the number of hard links inside the cache, by inode. Any further link may belong to an environment
    that an earlier release created, and did not register.
    """
    return all(
        status.st_nlink <= (link_counts or {}).get(status.st_ino, 1) and max(status.st_ctime, status.st_mtime) <= limit
        for status in _stat_files(path)
    )


def _measure_usage(directories: Iterable[Path]) -> Usage:
    files = [status for directory in directories for status in _stat_files(directory)]
    return Usage(
        size=sum(file.st_size for file in files), shared=sum(file.st_size for file in files if file.st_nlink > 1)
    )


def _stat_files(path: Path) -> Iterator[os.stat_result]:
    walked = (os.path.join(directory, name) for directory, _, names in os.walk(path) for name in names)
    for file in [str(path)] if path.is_file() else walked:
        with suppress(FileNotFoundError):  # another process may delete it concurrently
            yield os.lstat(file)


def _delete_path(path: Path) -> None:
    remove_tree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def push_cache(
    *, prefix: str | Path | None = None, environment: str | None = None, listener: Listener = ignore_event
) -> dict[str, str]:
    """Upload the environment's built wheels to `PROVISION_SHARED_CACHE`. Return what happened to each, by name."""
    from provision.api._sync import select_prefix
    from provision.build.cache import compute_wheel_key
    from provision.build.installed import ExtensionRegistry
    from provision.build.shared_cache import push_wheel
    from provision.environment.model import open_environment

    registry, outcomes = ExtensionRegistry(open_environment(select_prefix(prefix, environment))), {}
    for name, extension in registry.installed.items():
        if extension.built.editable or extension.built.unobserved or not (wheel := registry.find_wheel(name)):
            outcomes[name] = "not cacheable"
            continue
        with report_step(listener, f"Uploading {name}"):
            outcomes[name] = (
                "uploaded" if push_wheel(wheel, compute_wheel_key(extension.built.parts)) else "already there"
            )
    return outcomes
