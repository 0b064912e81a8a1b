"""Copies the packages that a lock needs from a read-only site cache into the user's own.

Another user's files cannot be hard-linked, so an environment needs this one copy in any case. Each fingerprint
is copied too, so a file that was changed in the site cache is detected like one changed in the user's.
"""

import os
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from provision.conda import install
from provision.lock.packages import CondaPackage, Wheel
from provision.pypi import installer
from provision.utils.cache_paths import CACHE_AREAS, get_cache_root, get_lock_path, get_site_cache
from provision.utils.cache_staging import open_staging_directory
from provision.utils.events import Listener, report_step


def import_site_packages(conda: Sequence[CondaPackage], wheels: Sequence[Wheel], listener: Listener) -> None:
    """A package that cannot be copied is left to be downloaded."""
    if not (site := get_site_cache()):
        return
    packages = [
        *(
            ("conda", package.sha256 or package.md5 or "", _list_conda_paths(site, package))
            for package in conda
            if not install.is_cached(package)
        ),
        *(("uv", wheel.sha256, _list_wheel_paths(site, wheel)) for wheel in wheels if not installer.is_cached(wheel)),
    ]
    seals = site / CACHE_AREAS["seals"].path
    available = [(area, [*paths, seals / digest]) for area, digest, paths in packages if paths]
    if not (available := [(area, paths) for area, paths in available if all(map(os.path.exists, paths))]):
        return
    with report_step(listener, f"Copying {len(available)} packages from the site cache", len(available)) as advance:
        for copied_count, (area, paths) in enumerate(available, 1):
            with suppress(OSError), open_staging_directory(area, listener) as staging:
                for path in paths:
                    _copy_entry(path, staging / "entry", get_cache_root() / path.relative_to(site))
            advance(copied_count, None)


def _list_conda_paths(site: Path, package: CondaPackage) -> list[Path]:
    directory = site / CACHE_AREAS["conda"].path / package.stem
    return [get_lock_path(directory), directory]  # rattler keeps the package's hash in the first


def _list_wheel_paths(site: Path, wheel: Wheel) -> list[Path]:
    """uv keeps an unpacked archive, a link and a record that name it, and the index page, for each index."""
    cache, paths = site / CACHE_AREAS["uv"].path, []
    indexes, version = ("pypi", "index/*"), wheel.file.split("-")[1]
    for link in chain.from_iterable(cache.glob(f"wheels-v*/{index}/{wheel.name}/{version}-*") for index in indexes):
        if link.is_symlink():
            archive = cache.joinpath(*link.readlink().parts[-2:])
            paths += [archive, link, link.with_name(f"{link.name}.http")]
    pages = chain.from_iterable(cache.glob(f"simple-v*/{index}/{wheel.name}.rkyv") for index in indexes)
    return [*paths, *pages] if paths else []


def _copy_entry(source: Path, temporary: Path, destination: Path) -> None:
    if os.path.lexists(destination) and source.is_dir():
        return
    if source.is_symlink() or not source.is_dir():
        shutil.copy2(source, temporary, follow_symlinks=False)
    else:
        shutil.copytree(source, temporary, symlinks=True)
    for path in (temporary, *(() if temporary.is_symlink() else temporary.rglob("*"))):
        if not path.is_symlink():
            path.chmod(path.stat().st_mode | stat.S_IWUSR)
    destination.parent.mkdir(parents=True, exist_ok=True)
    temporary.replace(destination)
