"""Selects the lock that `create` installs, and checks it against this machine before any download."""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from provision.api import _targets
from provision.api._current_lock import ensure_lock, get_stale_reason, read_optional_lock
from provision.api._install import INSTALLED_LOCK_PATH, CreateOptions
from provision.compat.plan import ConflictError, select_compatible_stack
from provision.compat.request import StackRequest
from provision.compat.selection import select_stack
from provision.compat.stack import Conflict
from provision.environment.location import check_prefix
from provision.host.machine import Machine, detect_machine
from provision.lock.model import Lock
from provision.utils.errors import InputError, RefusedError
from provision.utils.events import Listener, Notice


def ensure_machine_lock(create_options: CreateOptions, listener: Listener, *, locked: bool) -> Lock:
    recipe, machine = create_options.recipe, detect_machine()
    platform = _targets.get_supported_platform(machine)
    check_prefix(create_options.prefix)
    if not _targets.supports_platform(recipe, platform):
        message = f"`{recipe.name}` is for {', '.join(recipe.platforms)}, and this machine is {platform}"
        raise RefusedError(message, f"add `{platform}` to `platforms` under `[target]`, or choose another recipe")
    lock = read_optional_lock(recipe.lock_path)
    if recipe.builtin and not locked and not (lock and _is_lock_usable(lock, create_options, machine)):
        lock = _resolve_builtin_for_machine(create_options, machine, listener)
    else:
        if get_stale_reason(recipe, lock, platform) and not locked:
            _check_recipe_fits(create_options, machine)
        lock = ensure_lock(
            recipe, listener, locked=locked, platform=platform, gpus=create_options.gpus, offline=create_options.offline
        )
    check_machine_compatibility(lock, create_options, machine)
    return lock


def check_machine_compatibility(lock: Lock, create_options: CreateOptions, machine: Machine) -> None:
    """Raise an error with fixes if this machine's driver, GPUs or glibc are incompatible with the lock."""
    if conflicts := _find_conflicts(lock, create_options, machine):
        error = _targets.make_machine_conflict_error(
            conflicts,
            create_options.recipe,
            machine.platform,
            _targets.get_machine_assumptions(machine, create_options.gpus),
        )
        _add_other_machine_hint(
            error, create_options, machine, lambda options: not _find_conflicts(lock, options, machine)
        )
        raise error


def _add_other_machine_hint(
    error: ConflictError,
    create_options: CreateOptions,
    machine: Machine,
    is_compatible: Callable[[CreateOptions], bool],
) -> None:
    """Suggest `--gpu` if the conflict disappears without this machine's GPUs."""
    other_gpus = tuple(gpu for gpu in create_options.gpus if gpu not in machine.architectures)
    if other_gpus and is_compatible(replace(create_options, gpus=other_gpus)):
        error.hint = f"{error.hint}; to build only for another machine, pass `--gpu {','.join(other_gpus)}`"


def _resolve_builtin_for_machine(create_options: CreateOptions, machine: Machine, listener: Listener) -> Lock:
    """Resolve a lock that is stored with the environment; a built-in recipe's lock is never modified."""
    with suppress(InputError):
        if (stored_lock := read_optional_lock(create_options.prefix / INSTALLED_LOCK_PATH)) and _is_lock_usable(
            stored_lock, create_options, machine
        ):
            return stored_lock
    listener(Notice(text=f"{create_options.recipe.name} has no lock that fits this machine: resolving it"))
    _check_recipe_fits(create_options, machine)
    from provision.resolve.recipe import ResolveOptions, resolve_recipe

    assumptions = _targets.get_machine_assumptions(machine, create_options.gpus)
    return resolve_recipe(
        create_options.recipe,
        ResolveOptions(platforms=(machine.platform,), assumed=assumptions, offline=create_options.offline),
        listener,
    )


def _is_lock_usable(lock: Lock, create_options: CreateOptions, machine: Machine) -> bool:
    return not get_stale_reason(create_options.recipe, lock, machine.platform) and not _find_conflicts(
        lock, create_options, machine
    )


def _find_conflicts(lock: Lock, create_options: CreateOptions, machine: Machine) -> tuple[Conflict, ...]:
    local_assumptions = _targets.get_machine_assumptions(machine, create_options.gpus)
    return _targets.find_machine_conflicts(lock.platforms[machine.platform], local_assumptions, machine.glibc)


def _check_recipe_fits(create_options: CreateOptions, machine: Machine) -> None:
    """Raise `ConflictError` before any download, if no lock of the recipe could work on `machine`."""

    def make_request(options: CreateOptions) -> StackRequest:
        assumptions = _targets.get_machine_assumptions(machine, options.gpus)
        return _targets.make_local_request(options.recipe, machine.platform, assumptions)

    try:
        select_compatible_stack(make_request(create_options))
    except ConflictError as error:
        _add_other_machine_hint(
            error, create_options, machine, lambda options: bool(select_stack(make_request(options), only_working=True))
        )
        raise
