"""Finds missing and modified files of an environment."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from provision.environment import records
from provision.environment.generated_files import find_modified_links, list_generated_files
from provision.environment.model import Environment
from provision.environment.records import InstalledFile
from provision.host.machine import count_usable_cores
from provision.utils import fingerprints
from provision.utils.files import hash_file
from provision.utils.threads import open_thread_pool
from provision.utils.versions import parse_version

GENERATED_FILES_OWNER = "the toolkit view and activation"
POST_LINK_MANIFEST = "post-link-files.txt"
_CHECKED = "checked"  # its modification time is that of the last successful inspection


class IntegrityReport(msgspec.Struct, frozen=True, kw_only=True):
    """`damage` maps each damaged package to its faults."""

    files: int
    damage: dict[str, list[str]]
    modified_paths: tuple[str, ...]


def list_files_by_owner(
    environment: Environment, extensions: Iterable[str] = ()
) -> dict[str, list[InstalledFile] | None]:
    """None for a package whose record is gone."""
    prefix = environment.prefix
    owners = {package.stem: records.list_conda_files(prefix, package.stem) for package in environment.locked.conda}
    for owner, directory in find_wheel_records(environment, extensions).items():
        owners[owner] = records.list_wheel_files(directory) if directory else None
    if environment.on_windows:
        from provision.environment.windows import list_linked_files

        owners["the toolkit"] = list_linked_files(prefix)
    if (manifest := environment.state_directory / POST_LINK_MANIFEST).exists():
        paths = (str(prefix / name) for name in manifest.read_text("utf-8").splitlines())
        owners["post-link scripts"] = [InstalledFile(path) for path in paths if os.path.lexists(path)]
    return owners | {GENERATED_FILES_OWNER: list_generated_files(prefix)}


def find_wheel_records(environment: Environment, extensions: Iterable[str]) -> dict[str, Path | None]:
    """The `.dist-info` of each managed wheel; None if it is missing or pip replaced it with another version."""
    installed = records.find_distributions(environment.site_packages)
    targets: dict[str, Path | None] = {}
    for wheel in environment.locked.wheels:
        directories = installed.get(wheel.name, [])
        is_locked = len(directories) == 1 and _is_same_version(directories[0].stem.partition("-")[2], wheel.version)
        targets[f"{wheel.name} {wheel.version}"] = directories[0] if is_locked else None
    # An extension that the user uninstalled does not count as damage.
    return targets | {name: installed[name][0] for name in extensions if name in installed}


def _is_same_version(installed: str, locked: str) -> bool:
    with suppress(ValueError):
        return parse_version(installed).public == parse_version(locked).public
    return False


def inspect_files(environment: Environment, extensions: Iterable[str] = ()) -> IntegrityReport:
    """Hash each file whose ctime is later than the last inspection. Every modification updates the ctime."""
    checked, started = environment.state_directory / _CHECKED, environment.state_directory / f"{_CHECKED}.next"
    with suppress(OSError):  # a shared environment may be read-only
        started.touch()
    owners = list_files_by_owner(environment, extensions)
    wrong = find_modified_files(owners, since=checked.stat().st_mtime_ns if checked.exists() else 0)
    if links := find_modified_links(environment.prefix):
        wrong[GENERATED_FILES_OWNER] = list(dict.fromkeys([*wrong.get(GENERATED_FILES_OWNER, ()), *links]))
    damage = {
        owner: [f"`{os.path.relpath(path, environment.prefix)}` is {_describe_damage(path)}" for path in paths]
        for owner, paths in wrong.items()
    } | {owner: ["it is not installed as locked"] for owner, files in owners.items() if files is None}
    with suppress(OSError):
        started.unlink() if damage else started.replace(checked)
    # The cache shares these files, so its copies must be hashed before they are installed again.
    for package in environment.locked.conda:
        if package.stem in damage:
            fingerprints.write_fingerprint(package.sha256 or package.md5 or "", None)
    for wheel in environment.locked.wheels:
        if f"{wheel.name} {wheel.version}" in damage:
            fingerprints.write_fingerprint(wheel.sha256, None)
    return IntegrityReport(
        files=sum(len(files or ()) for files in owners.values()),
        damage=damage,
        modified_paths=tuple(path for paths in wrong.values() for path in paths),
    )


def mark_files_verified(environment: Environment) -> None:
    (environment.state_directory / _CHECKED).touch()


def find_modified_files(owners: Mapping[str, list[InstalledFile] | None], since: int = 0) -> dict[str, list[str]]:
    digests: dict[str, set[str | None]] = {}
    for files in owners.values():
        for file in files or ():  # a path that two packages hold may have either's content
            digests.setdefault(file.path, set()).add(file.sha256)
    wrong, unverified = set(), []
    for path, allowed in digests.items():
        try:
            status = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            wrong.add(path)
            continue
        # On Windows, `st_ctime` is the creation time.
        if None not in allowed and max(status.st_ctime_ns, status.st_mtime_ns) >= since:
            unverified.append((status.st_size, path))

    def list_differing_files(paths: list[tuple[int, str]]) -> list[str]:
        return [path for _, path in paths if not os.path.isfile(path) or hash_file(path) not in digests[path]]

    unverified.sort(reverse=True)
    count = min(count_usable_cores(), 8)
    with open_thread_pool(count) as workers:
        for share in [workers.submit(list_differing_files, unverified[start::count]) for start in range(count)]:
            wrong.update(share.result())
    damaged_files = {
        owner: [file.path for file in files or () if file.path in wrong] for owner, files in owners.items()
    }
    return {owner: paths for owner, paths in damaged_files.items() if paths}


def _describe_damage(path: str) -> str:
    return "changed" if os.path.lexists(path) else "missing"
