"""The environments that use the cache, and the cached packages that their locks need."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from provision.environment.model import Environment
from provision.lock.model import Lock
from provision.standalone.activate import STATE_DIRECTORY
from provision.utils.cache_paths import get_cache_path, list_cache_entries
from provision.utils.files import compute_digest, write_atomically


class Registration(msgspec.Struct, frozen=True, kw_only=True):
    """Repeats part of the lock, because another user of a shared cache may be unable to read `prefix`."""

    prefix: bytes  # a file name need not be valid Unicode
    conda_stems: list[str]
    wheel_names: list[str]
    package_hashes: list[str]
    source_ids: list[str]  # git commits and sdist hashes


def register_environment(environment: Environment, lock: Lock) -> None:
    """Make `cache prune` keep what `lock` needs, for as long as `environment` exists."""
    locked, extensions = environment.locked, lock.extensions.get(environment.platform, ())
    registration = Registration(
        prefix=os.fsencode(environment.prefix.absolute()),
        conda_stems=[package.stem for package in locked.conda],
        wheel_names=[wheel.name for wheel in locked.wheels],
        package_hashes=[package.sha256 or package.md5 or "" for package in locked.conda]
        + [wheel.sha256 for wheel in locked.wheels],
        source_ids=[extension.commit for extension in extensions if extension.commit]
        + [extension.sdist.sha256 for extension in extensions if extension.sdist],
    )
    write_atomically(
        get_cache_path("environments") / compute_digest(registration.prefix), msgspec.json.encode(registration)
    )


def collect_live_environments() -> dict[Path, Registration]:
    """Return the registrations by prefix, and delete those whose environment no longer exists."""
    registrations = {}
    for path in list_cache_entries("environments"):
        try:
            registration = msgspec.json.decode(path.read_bytes(), type=Registration)
            prefix = Path(os.fsdecode(registration.prefix))
            with suppress(PermissionError):
                os.stat(prefix / STATE_DIRECTORY)
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            path.unlink(missing_ok=True)
        else:
            registrations[prefix] = registration
    return registrations
