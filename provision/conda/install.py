"""Installing locked conda packages with rattler."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import msgspec
import rattler
from rattler import exceptions
from rattler.networking.middleware import AddHeadersMiddleware

from provision.conda.channels import Channels, await_with_stall_timeout, run_coroutine
from provision.lock.packages import CondaPackage
from provision.utils import fingerprints
from provision.utils.cache_paths import get_cache_path, get_lock_path
from provision.utils.cache_staging import lock_area, open_staging_directory
from provision.utils.errors import ResourceError
from provision.utils.events import Listener, Notice, ProgressCallback, report_step
from provision.utils.hard_links import unshare_files
from provision.utils.network import NETWORK_HINT, retry_attempts

_PERMANENT_ERROR = r"\b40[134]\b|[Hh]ash|mismatch|No space|denied|Read-only"
_OFFLINE_ERROR = "the network is not to be used"
_OFFLINE_HINT = "run once without `--offline` to fill the cache"


def install_conda(
    packages: Sequence[CondaPackage],
    prefix: Path,
    platform: str,
    listener: Listener,
    files: Mapping[str, Path] | None = None,
    *,
    offline: bool = False,
) -> None:
    """Make `prefix` contain exactly `packages`. `files` maps file names to local copies that replace downloads."""
    channels = Channels()
    records = [_make_record(package, (files or {}).get(package.file), channels) for package in packages]
    cache = get_cache_path("conda")
    added = [package for package in packages if not _get_record_path(package, prefix).exists()]
    with _stage_packages(listener) as (staging, unpublished):
        unverified = [package for package in packages if not _has_valid_fingerprint(package)]
        needs_verification = any((cache / package.stem).exists() for package in unverified)
        download_size = sum(package.size or 0 for package in packages if not is_cached(package))
        with report_step(
            listener, f"Installing {len(packages)} conda packages", download_size or None, "bytes"
        ) as advance:
            progress = _ProgressReporter(advance)

            def is_transient(error: BaseException) -> bool:
                is_install_error = isinstance(error, TimeoutError | exceptions.InstallerError)
                return is_install_error and not re.search(f"{_PERMANENT_ERROR}|{_OFFLINE_ERROR}", str(error))

            try:
                for attempt in retry_attempts(is_transient):
                    with attempt:
                        if attempt.num > 1:
                            listener(Notice(text=f"a conda download failed{progress.format_pending()}; retrying"))
                        progress = _ProgressReporter(advance)
                        work = rattler.install(
                            records,
                            prefix,
                            platform=rattler.Subdir(platform),
                            client=_make_offline_client() if offline else channels.create_client(),
                            package_cache=_open_package_cache(
                                [staging, cache], validate=needs_verification or attempt.num > 1
                            ),
                            execute_link_scripts=False,
                            reporter=progress,  # type: ignore[arg-type]
                        )
                        run_coroutine(await_with_stall_timeout(work, progress.get_state))
            except (TimeoutError, exceptions.InstallerError) as error:
                if offline and _OFFLINE_ERROR in str(error):
                    damaged = ", ".join(progress.list_downloads())
                    raise ResourceError(f"the cached copy of {damaged} is damaged", _OFFLINE_HINT) from None
                raise _make_install_error(
                    f"{error}{progress.format_pending() if isinstance(error, TimeoutError) else ''}"
                ) from None
    for package in unverified:
        # rattler validates only the packages that are missing from the prefix.
        if package.name in progress.names.values() and package.stem not in unpublished:
            fingerprints.write_fingerprint(_get_package_hash(package), _compute_package_fingerprint(package))
    # Packages that were already installed may hold users' edits, which a failure must not lose.
    for atomic, group in ((False, added), (True, [package for package in packages if package not in added])):
        unshare_files((path for package in group for path in _list_installed_files(package, prefix)), atomic=atomic)


@contextmanager
def _stage_packages(listener: Listener) -> Iterator[tuple[Path, set[str]]]:
    """Yield a layer for rattler to lock and download into, and a set that gets the stems left out of the cache."""
    unpublished = set[str]()
    get_cache_path("conda").mkdir(parents=True, exist_ok=True)

    def keep_finished_downloads(abandoned: Path) -> None:
        with suppress(OSError):
            _publish_packages(abandoned, can_replace=False)

    with open_staging_directory("conda", listener, keep_finished_downloads) as staging:
        try:
            yield staging, unpublished
        finally:
            with lock_area("conda", listener, keep_finished_downloads) as active:
                unpublished.update(_publish_packages(staging, can_replace=active == [staging]))


def _publish_packages(staging: Path, *, can_replace: bool) -> list[str]:
    """Move packages into the cache. Return the stems of those left out, since another install may read its copy."""
    unpublished = []
    for package in list(staging.glob("[!.]*/")):
        if (destination := get_cache_path("conda") / package.name).exists():
            if not can_replace:
                unpublished.append(package.name)
                continue
            destination.rename(staging / f".{package.name}")
        get_lock_path(package).replace(get_lock_path(destination))  # it holds the package's hash
        package.rename(destination)
    return unpublished


def _open_package_cache(layers: list[Path], *, validate: bool) -> rattler.PackageCache:
    mode = rattler.ValidationMode.full() if validate else rattler.ValidationMode.skip()
    return rattler.PackageCache.new_layered([*layers], validation_mode=mode)


class _PrefixRecord(msgspec.Struct):
    files: list[str] = []


def _get_record_path(package: CondaPackage, prefix: Path) -> Path:
    return prefix / "conda-meta" / f"{package.stem}.json"


def _list_installed_files(package: CondaPackage, prefix: Path) -> list[str]:
    record = msgspec.json.decode(_get_record_path(package, prefix).read_bytes(), type=_PrefixRecord)
    return [f"{prefix}{os.sep}{name}" for name in record.files]


def check_cached(packages: Sequence[CondaPackage]) -> None:
    """Raise an error if an offline install needs a package that is not cached."""
    if missing := [package.stem for package in packages if not is_cached(package)]:
        count_suffix = f" and {len(missing) - 1} more" if missing[1:] else ""
        message = f"the cache has no copy of the conda package {missing[0]}{count_suffix}"
        raise ResourceError(message, _OFFLINE_HINT)


def _make_offline_client() -> rattler.Client:
    """rattler has no offline mode, but it calls this middleware before each request."""

    def raise_offline_error(host: str, path: str) -> NoReturn:
        raise ConnectionError(_OFFLINE_ERROR)

    return rattler.Client([AddHeadersMiddleware(raise_offline_error)])


def is_cached(package: CondaPackage) -> bool:
    return (get_cache_path("conda") / package.stem / "info").is_dir()


def _get_package_hash(package: CondaPackage) -> str:
    return package.sha256 or package.md5 or ""


def _compute_package_fingerprint(package: CondaPackage) -> str | None:
    return (
        fingerprints.compute_fingerprint(fingerprints.walk_files(get_cache_path("conda") / package.stem))
        if is_cached(package)
        else None
    )


def _has_valid_fingerprint(package: CondaPackage) -> bool:
    seal = fingerprints.read_fingerprint(_get_package_hash(package))
    return seal is not None and seal == _compute_package_fingerprint(package)


def _make_record(package: CondaPackage, local: Path | None, channels: Channels) -> rattler.RepoDataRecord:
    record = rattler.PackageRecord(
        package.name,
        package.version,
        rattler.BuildString(package.build),
        0,
        package.subdir,
        noarch="python" if package.noarch_python else None,
        depends=list(package.depends),
        sha256=bytes.fromhex(package.sha256) if package.sha256 else None,
        md5=bytes.fromhex(package.md5) if package.md5 else None,
        size=package.size,
        python_site_packages_path=package.site_packages,
    )
    url = local.absolute().as_uri() if local else channels.get_file_url(package)
    return rattler.RepoDataRecord(record, package.file, url, channels.get_url(package.channel))


def _make_install_error(reason: str) -> ResourceError:
    hint = NETWORK_HINT
    if re.search("[Hh]ash|mismatch", reason):
        hint = "the server's file is not the one that was locked; if its publisher replaced it, run `provision lock`"
    elif re.search("No space|denied|Read-only", reason):
        hint = "free some space, or move the cache with `PROVISION_CACHE_DIR`"
    return ResourceError(f"cannot install the conda packages: {reason}", hint)


class _ProgressReporter:
    """rattler calls whichever of its reporter's methods exist."""

    def __init__(self, advance: ProgressCallback) -> None:
        self.names: dict[int, str] = {}
        self._received: dict[int, int] = {}
        self._active: set[int] = set()
        self._advance = advance

    def get_state(self) -> object:
        return (frozenset(self._active), sum(self._received.values())) if self._active else None

    def list_downloads(self) -> list[str]:
        return sorted(self.names[entry] for entry in self._active)

    def format_pending(self) -> str:
        return f" ({', '.join(self.list_downloads())})" if self._active else ""

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        self.names[operation] = package_name
        return operation

    def on_download_start(self, cache_entry: int) -> int:
        self._active.add(cache_entry)
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._received[download_idx] = progress
        self._advance(sum(self._received.values()), None)

    def on_populate_cache_complete(self, cache_entry: int) -> None:
        self._active.discard(cache_entry)
