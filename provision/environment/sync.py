"""Synchronizes a prefix with a lock by the fewest changes."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import msgspec
from msgspec.structs import replace

from provision.compat.plan import ConflictError
from provision.conda.install import check_cached, install_conda
from provision.environment.backup import preserve_files
from provision.environment.clobbers import find_clobber_conflicts
from provision.environment.conda_scripts import read_package_activation, run_post_link_scripts
from provision.environment.disk_space import check_disk_space
from provision.environment.finalize import write_toolkit_and_activation
from provision.environment.integrity import inspect_files, mark_files_verified
from provision.environment.model import ENVIRONMENT_FILE, Environment, read_installed_environment
from provision.environment.ownership import find_pip_distributions, list_cached_wheel_files
from provision.environment.pip_packages import relocate_pip_scripts, remove_stranded_packages
from provision.environment.prefix import (
    delete_managed_files,
    extend_environment,
    is_dirty,
    list_built_distributions,
    list_edited_files,
    list_unmanaged_files,
    mark_dirty,
    modify_environment,
)
from provision.environment.records import find_distributions
from provision.environment.site_cache import import_site_packages
from provision.environment.variables import ActivationRow, build_activation
from provision.environment.wheels import check_torch, install_wheels, unshare_environment
from provision.pypi.indexes import Indexes
from provision.pypi.installer import WheelInstaller, uninstall_wheels
from provision.pypi.uv import get_target_arguments
from provision.utils.events import Listener, Notice
from provision.utils.files import write_atomically
from provision.utils.threads import open_thread_pool


class PackageSources(msgspec.Struct, frozen=True, kw_only=True):
    """Package sources. `files` maps file names to local copies that replace downloads."""

    indexes: Indexes
    offline: bool = False
    files: Mapping[str, Path] = {}


def sync_environment(
    environment: Environment,
    sources: PackageSources,
    listener: Listener,
    about_to_change: Callable[[], None],
    toolkit_ready: Callable[[Sequence[ActivationRow]], None],
) -> None:
    """The caller holds the prefix lock. `toolkit_ready` is called once nvcc works, while wheels still download."""
    prefix, locked = environment.prefix, environment.locked
    activation = build_activation(environment)  # on Windows this refuses a machine without a fitting MSVC
    previous = read_installed_environment(prefix)
    before = _find_reusable_environment(environment, listener)
    previous_conda, previous_wheels = (before.locked.conda, before.locked.wheels) if before else ((), ())
    conda = [package for package in locked.conda if package not in previous_conda]
    wheels = [wheel for wheel in locked.wheels if wheel not in previous_wheels]
    check_disk_space(prefix, conda, wheels)
    import_site_packages(conda, wheels, listener)
    if sources.offline:
        check_cached([package for package in conda if package.file not in sources.files])
    installer = WheelInstaller(sources.indexes, offline=sources.offline, files=sources.files)
    target = _get_uv_target(environment)
    if before:  # so that a failed download leaves the old environment usable
        installer.download(wheels, target, listener)

    about_to_change()
    removed_wheels = [wheel.name for wheel in previous_wheels if wheel not in locked.wheels]
    unmanaged = list_unmanaged_files(prefix)
    pip_files = {name for names in find_pip_distributions(prefix, unmanaged).values() for name in names}
    user_files = [*(list_edited_files(prefix) if is_dirty(prefix) else ()), *sorted(set(unmanaged) - pip_files)]
    with preserve_files(prefix, user_files, listener), modify_environment(environment), open_thread_pool(1) as workers:
        if before:
            unshare_environment(before)
        else:
            downloading = workers.submit(installer.download, wheels, target, listener)
            remove_stranded_packages(environment, unmanaged, listener)
            delete_managed_files(prefix)
        if previous and previous.prefix != prefix:
            relocate_pip_scripts(environment, previous.prefix, unmanaged)
        # First, or uv would delete files that have passed to a conda package.
        uninstall_wheels(removed_wheels, environment.python)
        if locked.conda != previous_conda:
            install_conda(locked.conda, prefix, environment.platform, listener, sources.files, offline=sources.offline)
        if conflicts := find_clobber_conflicts(environment):
            raise ConflictError(conflicts)
        newly_allowed = set(environment.post_link).difference(before.post_link if before else ())
        run_post_link_scripts(environment, {package.name for package in conda} | newly_allowed, listener)
        activation = [*read_package_activation(environment, activation), *activation]
        if not before:
            if not downloading.done():
                write_toolkit_and_activation(environment, activation, with_wheels=False)
                toolkit_ready(activation)
            downloading.result()
        install_wheels(wheels, environment, installer, listener)
        check_torch(environment)
        write_toolkit_and_activation(environment, activation, with_wheels=True)
        _write_environment_file(environment)
        if not before:
            mark_files_verified(environment)
    # Removing a package also deletes the files that it shared with another.
    if before and (removed_wheels or locked.conda != previous_conda) and inspect_files(environment).damage:
        mark_dirty(prefix)
        sync_environment(environment, sources, listener, about_to_change, toolkit_ready)


def add_wheels(
    environment: Environment, sources: PackageSources, listener: Listener, about_to_change: Callable[[], None]
) -> bool:
    """Install new wheels without reading the installed files. False, with no change, if anything else differs."""
    locked, before = environment.locked, read_installed_environment(environment.prefix)
    if not before or is_dirty(environment.prefix) or not set(before.locked.wheels) < set(locked.wheels):
        return False
    wheels = [wheel for wheel in locked.wheels if wheel not in before.locked.wheels]
    names = {wheel.name for wheel in wheels}
    if (
        replace(before, locked=replace(before.locked, wheels=locked.wheels, glibc=locked.glibc)) != environment
        or any(name.startswith("nvidia-") for name in names)  # they are part of the toolkit view
        or names & find_distributions(environment.site_packages).keys()
        or build_activation(before) != build_activation(environment)
    ):
        return False
    check_disk_space(environment.prefix, [], wheels)
    import_site_packages([], wheels, listener)
    installer = WheelInstaller(sources.indexes, offline=sources.offline, files=sources.files)
    installer.download(wheels, _get_uv_target(environment), listener)
    paths = list_cached_wheel_files(wheels, environment)
    if paths.keys() != names or any(map(os.path.lexists, chain(*paths.values()))):
        return False
    about_to_change()
    with extend_environment(environment):
        install_wheels(wheels, environment, installer, listener, reinstall=False)
        _write_environment_file(environment)
    return True


def _get_uv_target(environment: Environment) -> Sequence[str]:
    return get_target_arguments(environment.platform, environment.stack.python or "", environment.locked.glibc)


def _write_environment_file(environment: Environment) -> None:
    write_atomically(environment.state_directory / ENVIRONMENT_FILE, msgspec.json.encode(environment, enc_hook=str))


def _find_reusable_environment(environment: Environment, listener: Listener) -> Environment | None:
    """The installed environment, if it is complete and can be updated incrementally."""
    prefix = environment.prefix
    before = read_installed_environment(prefix)
    if is_dirty(prefix):
        reason = "it is incomplete or damaged"
    elif not before:
        return None
    else:
        inspection = inspect_files(replace(before, prefix=prefix), list_built_distributions(prefix))
        if before.prefix != prefix:
            reason = "it was moved or copied"
        elif before.site_packages != environment.site_packages:
            reason = "its Python changes"
        elif inspection.damage:
            reason = f"files of {', '.join(inspection.damage)} were changed"
        else:
            return before
        if inspection.modified_paths:
            mark_dirty(prefix, inspection.modified_paths)
    listener(Notice(text=f"rebuilding the environment: {reason}"))
    return None
