"""Locked packages as the files that were published. rattler and uv keep only what they unpack from them."""

import hashlib
import os
import re
import threading
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, as_completed
from pathlib import Path

import rattler
from rattler import package_streaming

from provision.conda.channels import Channels, await_with_stall_timeout, run_coroutine
from provision.lock.packages import CondaPackage, Wheel
from provision.pypi.download import download_file
from provision.pypi.indexes import Indexes
from provision.pypi.urls import find_wheel_urls
from provision.utils.cache_paths import get_cache_path
from provision.utils.errors import InputError, ResourceError
from provision.utils.events import Listener, ProgressCallback, ignore_event, report_step
from provision.utils.files import acquire_file_lock
from provision.utils.network import NETWORK_HINT, retry_attempts
from provision.utils.threads import open_thread_pool

Package = CondaPackage | Wheel
_MAX_CONCURRENT_DOWNLOADS = 6


def get_locked_hash(package: Package) -> tuple[str, str]:
    """The algorithm and the digest."""
    if isinstance(package, CondaPackage) and not package.sha256:
        return "md5", package.md5 or ""
    return "sha256", package.sha256 or ""


def hash_archive(path: Path, algorithm: str) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def fetch_archives(
    packages: Sequence[Package], target: Sequence[str], indexes: Indexes, listener: Listener
) -> dict[str, Path]:
    """Download the archives into the cache, verify their hashes, and return their paths by file name."""
    missing_packages = [package for package in packages if not _get_archive_path(package).exists()]
    urls = find_wheel_urls([archive for archive in missing_packages if isinstance(archive, Wheel)], target, indexes)
    channels, received = Channels(), dict.fromkeys((package.file for package in packages), 0)
    abandoned = threading.Event()  # after a failure or Ctrl-C, the other downloads are not waited for
    total = (
        sum(package.size or 0 for package in missing_packages)
        if all(package.size for package in missing_packages)
        else None
    )
    with report_step(listener, f"Fetching {len(packages)} packages", total, "bytes") as advance:

        def fetch(package: Package) -> Path:
            def report_progress(completed: int, total: int | None) -> None:
                if abandoned.is_set():
                    raise CancelledError
                received[package.file] = completed
                advance(sum(received.values()), None)

            def get_destination(path: Path) -> None:
                if isinstance(package, CondaPackage):
                    _download_conda(package, path, channels, report_progress)
                else:
                    url = urls.get(package.file) or find_wheel_urls([package], target, indexes)[package.file]
                    download_file(url, indexes.get_url(package.index), path, indexes, report_progress)

            return _ensure_cached(package, get_destination)

        with open_thread_pool(_MAX_CONCURRENT_DOWNLOADS) as workers:
            largest_first = sorted(packages, key=lambda package: -(package.size or 0))
            fetching = {package.file: workers.submit(fetch, package) for package in largest_first}
            try:
                for done in as_completed(fetching.values()):
                    done.result()
            finally:
                abandoned.set()
    return {package.file: fetching[package.file].result() for package in packages}


def list_archive_paths(archive: Path) -> list[str]:
    """The relative paths that installing a wheel or a conda package would write."""
    try:
        if archive.suffix == ".whl":
            with zipfile.ZipFile(archive) as wheel:
                return wheel.namelist()
        return [str(entry.relative_path) for entry in rattler.PathsJson.from_package_archive(archive).paths]
    except Exception as error:  # rattler's errors have no common base
        raise InputError(f"`{archive.name}` is not a package: {error}") from None


def _get_archive_path(package: Package) -> Path:
    return get_cache_path("archives") / get_locked_hash(package)[1] / package.file


def _ensure_cached(package: Package, download_into: Callable[[Path], None]) -> Path:
    path, (algorithm, expected) = _get_archive_path(package), get_locked_hash(package)
    path.parent.parent.mkdir(parents=True, exist_ok=True)
    with acquire_file_lock(path.parent.with_suffix(".lock"), f"`{package.file}`", ignore_event):
        path.parent.mkdir(exist_ok=True)
        os.utime(path.parent)  # for `cache prune`
        if not (path.is_file() and hash_archive(path, algorithm) == expected):
            download_into(partial := path.with_name("partial"))
            if (actual_hash := hash_archive(partial, algorithm)) != expected:
                partial.unlink()
                hint = f"if its publisher replaced it, run `provision lock --upgrade-package {package.name}`"
                raise ResourceError(f"`{package.file}` has the {algorithm} {actual_hash}, not {expected}", hint)
            partial.replace(path)
    return path


def _download_conda(package: CondaPackage, path: Path, channels: Channels, advance: ProgressCallback) -> None:
    def get_written_size() -> int:
        advance(size := path.stat().st_size, None)
        return size

    async def try_download() -> None:
        path.write_bytes(b"")
        work = package_streaming.download_to_path(channels.create_client(), channels.get_file_url(package), path)
        await await_with_stall_timeout(work, get_written_size)

    def is_transient(error: BaseException) -> bool:
        return isinstance(error, RuntimeError | OSError) and not re.search(r"\b40[134]\b|No space", str(error))

    try:
        for attempt in retry_attempts(is_transient):
            with attempt:
                run_coroutine(try_download())
    except (RuntimeError, OSError) as error:
        raise ResourceError(f"cannot download `{package.file}`: {error}", NETWORK_HINT) from None
