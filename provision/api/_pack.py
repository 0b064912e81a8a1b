"""`provision pack`: transfer an environment to an offline machine."""

import glob
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from provision.api._current_lock import ensure_lock
from provision.api._install import CreateOptions, install_environment
from provision.api._machine_lock import check_machine_compatibility, ensure_machine_lock
from provision.api._output import check_output, select_platform
from provision.api._state import Created
from provision.api._sync import record_project
from provision.api._targets import supports_platform
from provision.api._up_to_date import find_current_result
from provision.build.installed import list_installed_wheels
from provision.environment.location import allocate_prefix, check_prefix
from provision.environment.model import DEFAULT_PREFIX, open_environment
from provision.exporters.pack_file import FORMAT, LOCK, RECIPE, Manifest, Pack, has_pack_signature, write_pack
from provision.exporters.portable_recipe import render_portable_files
from provision.fetch.archives import Package, fetch_archives
from provision.host.machine import Machine, detect_machine
from provision.lock.model import Lock
from provision.pypi import installer
from provision.pypi.indexes import Indexes
from provision.pypi.uv import get_target_arguments
from provision.recipe.find import find_recipe
from provision.recipe.parse import parse_gpus, parse_recipe
from provision.resolve.linked_wheels import LinkedWheels
from provision.standalone.activate import STATE_DIRECTORY
from provision.utils.architectures import can_run_on, include_gpus
from provision.utils.cache_paths import get_cache_path
from provision.utils.errors import InputError, RefusedError
from provision.utils.events import Listener, ignore_event
from provision.utils.files import acquire_file_lock, hash_file, write_atomically
from provision.utils.platforms import PLATFORMS


class Packed(msgspec.Struct, frozen=True, kw_only=True):
    """`gpus` are the target architectures; if empty, the installing machine selects them."""

    ok: bool = True
    path: str
    size: int
    platform: str
    gpus: tuple[str, ...]
    conda_packages: int
    wheels: int
    extensions: tuple[str, ...]


def pack(
    recipe: str | Path | None = None,
    *,
    output: str | Path,
    gpus: Sequence[str] = (),
    platform: str | None = None,
    locked: bool = False,
    environment: str | None = None,
    listener: Listener = ignore_event,
) -> Packed:
    """Lock if needed, build the extensions, and write all that `create_from_pack` needs into one file."""
    loaded_recipe, path, gpu_architectures, machine = (
        find_recipe(recipe, environment),
        Path(output),
        parse_gpus(gpus),
        detect_machine(),
    )
    check_output(path, "pack", has_pack_signature)
    with _lock_work_directory(listener) as directory, ExitStack() as cleanup:
        create_options = CreateOptions(recipe=loaded_recipe, prefix=_get_temp_prefix(directory, cleanup), verify=False)
        is_local_platform = platform in (None, machine.platform) and machine.platform in PLATFORMS
        if is_local_platform and supports_platform(loaded_recipe, machine.platform):
            platform, create_options = (
                machine.platform,
                replace(
                    create_options, gpus=gpu_architectures or loaded_recipe.get_platform_spec(machine.platform).gpus
                ),
            )
            lock = ensure_machine_lock(create_options, listener, locked=locked)
        else:
            lock = ensure_lock(loaded_recipe, listener, locked=locked)
            platform = select_platform(lock, platform)
            create_options = replace(
                create_options, gpus=gpu_architectures or loaded_recipe.get_platform_spec(platform).gpus
            )
            check_machine_compatibility(lock, create_options, Machine(platform=platform))
        names = tuple(extension.name for extension in lock.extensions.get(platform, ()))
        if names and platform != machine.platform:
            raise RefusedError(
                f"extensions for {platform} cannot be built on {machine.platform}", f"pack on {platform}"
            )
        locked_platform = lock.platforms[platform]
        # Afterwards they are in the cache, where `fetch_archives` finds them.
        LinkedWheels(loaded_recipe, locked_platform.stack, listener).fetch_files(locked_platform.wheels)
        packages: list[Package] = [*locked_platform.conda, *locked_platform.wheels]
        target = get_target_arguments(platform, locked_platform.stack.python or "", locked_platform.glibc)
        files = fetch_archives(packages, target, Indexes(loaded_recipe.get_platform_spec(platform).indexes), listener)
        for_gpus, built = (
            _build_extensions(replace(create_options, files=files), lock, platform, listener)
            if names
            else (create_options.gpus, [])
        )
        hashes = {wheel.name: hash_file(wheel) for wheel in built}
        manifest = Manifest(format=FORMAT, platform=platform, gpus=for_gpus, built=hashes)
        for stale_file in path.resolve().parent.glob(f".{glob.escape(path.resolve().name)}.{'[0-9a-f]' * 8}.tmp"):
            stale_file.unlink()  # left by a killed process
        texts = dict(zip((RECIPE, LOCK), render_portable_files(loaded_recipe, lock, strip_paths=True), strict=True))
        write_pack(path, manifest, texts, files | {wheel.name: wheel for wheel in built}, listener)
    return Packed(
        path=str(path),
        size=path.stat().st_size,
        platform=platform,
        gpus=for_gpus,
        conda_packages=len(locked_platform.conda),
        wheels=len(locked_platform.wheels),
        extensions=names,
    )


def create_from_pack(
    file: str | Path,
    *,
    prefix: str | Path | None = None,
    gpus: Sequence[str] = (),
    verify: bool = True,
    listener: Listener = ignore_event,
) -> Created:
    """Install and verify a pack's environment offline. The whole pack is validated before anything is installed."""
    packed, resolved_prefix, machine = Pack(Path(file)), allocate_prefix(prefix or DEFAULT_PREFIX), detect_machine()
    if packed.manifest.platform != machine.platform:
        message = f"`{file}` is for {packed.manifest.platform}, and this machine is {machine.platform}"
        raise RefusedError(message, f"pack it with `--platform {machine.platform}`")
    # The environment keeps the recipe, so that `create` can repair it later.
    home = resolved_prefix / STATE_DIRECTORY / "packs" / packed.identity
    recipe = parse_recipe(packed.texts[RECIPE], home / RECIPE)
    create_options = CreateOptions(
        recipe=recipe,
        prefix=resolved_prefix,
        gpus=_select_pack_gpus(packed, gpus, machine),
        offline=True,
        verify=verify,
    )
    check_prefix(resolved_prefix)
    check_machine_compatibility(packed.lock, create_options, machine)
    with _lock_work_directory(listener) as directory:
        create_options = replace(create_options, files=packed.unpack(directory, listener))
        if done := find_current_result(recipe, resolved_prefix, create_options.gpus, machine, verify, listener):
            return replace(done, recipe=str(file))
        for name in (RECIPE, LOCK):
            write_atomically(home / name, packed.texts[name])
        created = install_environment(create_options, packed.lock, listener)
        record_project(resolved_prefix, replace(recipe, builtin=True), [])  # clears what an earlier recipe recorded
    for earlier in set(home.parent.iterdir()) - {home}:
        shutil.rmtree(earlier, ignore_errors=True)
    return replace(created, recipe=str(file))


@contextmanager
def _lock_work_directory(listener: Listener) -> Iterator[Path]:
    """The path is constant, so that the next process deletes the files of a killed one."""
    directory = get_cache_path("packs").resolve() / "work"
    directory.parent.mkdir(parents=True, exist_ok=True)
    with acquire_file_lock(directory.with_suffix(".lock"), "another pack", listener, with_children=True):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(exist_ok=True)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def _get_temp_prefix(directory: Path, cleanup: ExitStack) -> Path:
    """A prefix inside the cache, which allows hard links, unless the cache path is not a valid prefix."""
    try:
        check_prefix(directory / "env")
    except InputError:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))).resolve()
    return directory / "env"


def _build_extensions(
    create_options: CreateOptions, lock: Lock, platform: str, listener: Listener
) -> tuple[tuple[str, ...], list[Path]]:
    """Return the target architectures and the built wheels. An editable extension is built as a regular wheel."""
    platform_spec = create_options.recipe.get_platform_spec(platform)
    base_recipe = replace(
        platform_spec, extensions=tuple(replace(extension, editable=False) for extension in platform_spec.extensions)
    )
    unpacked = {wheel.file for wheel in lock.platforms[platform].wheels if installer.is_cached(wheel)}
    files = {name: path for name, path in create_options.files.items() if name not in unpacked}
    create_options = replace(
        create_options, recipe=replace(create_options.recipe, linux=base_recipe, windows=base_recipe), files=files
    )
    if failed := [
        check for check in install_environment(create_options, lock, listener).checks if check.status == "failed"
    ]:
        raise RefusedError(f"{failed[0].name}: {failed[0].detail}", failed[0].fix)
    environment = open_environment(create_options.prefix)
    return environment.gpus or environment.architectures, list_installed_wheels(environment)


def _select_pack_gpus(packed: Pack, gpus: Sequence[str], machine: Machine) -> tuple[str, ...]:
    architectures = parse_gpus(gpus) or include_gpus(packed.gpus, machine.architectures)
    if not packed.manifest.built:
        return architectures

    def list_unsupported(requested: Sequence[str]) -> str:
        return ", ".join(
            gpu
            for gpu in requested
            if gpu not in packed.gpus and not any(can_run_on(code, gpu) for code in packed.gpus)
        )

    built_for = f"the pack's extensions were built for GPU {', '.join(packed.gpus)}"
    if missing := list_unsupported(architectures):
        raise RefusedError(f"{built_for}, not {missing}", f"pack it again with `--gpu {','.join(architectures)}`")
    return packed.gpus
