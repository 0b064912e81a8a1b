"""Which platforms and machines a recipe is meant for, and whether a lock fits this one."""

from msgspec.structs import replace

from provision.compat.check import check_compatibility
from provision.compat.plan import ConflictError, select_compatible_stack
from provision.compat.request import Assumptions, StackRequest, make_stack_request
from provision.compat.stack import Conflict
from provision.host.machine import Machine
from provision.lock.model import Lock, PlatformLock
from provision.recipe.model import Recipe
from provision.utils.architectures import can_run_on
from provision.utils.errors import InputError
from provision.utils.platforms import PLATFORMS, is_windows
from provision.utils.versions import is_version_in_range

_DEFAULT_GLIBC = ">=2.28"


def get_supported_platform(machine: Machine) -> str:
    if machine.platform not in PLATFORMS:
        hint = f"it runs on {', '.join(PLATFORMS)}; from here you can lock for those under `[target] platforms`"
        raise InputError(f"CUDA does not run on this platform, {machine.platform}", hint)
    return machine.platform


def get_target_platforms(recipe: Recipe, lock: Lock | None, machine: Machine) -> tuple[str, ...]:
    return recipe.platforms or (tuple(lock.platforms) if lock else (get_supported_platform(machine),))


def supports_platform(recipe: Recipe, platform: str) -> bool:
    """A built-in recipe is resolved again for another platform, unless it is specific to Windows."""
    if not recipe.platforms or platform in recipe.platforms:
        return True
    return recipe.builtin and not all(map(is_windows, recipe.platforms))


def get_machine_assumptions(machine: Machine, gpus: tuple[str, ...] = ()) -> Assumptions:
    """If this machine lacks one of `gpus`, the target is another machine, so the local driver is not assumed."""
    is_for_other_gpus = gpus and not any(can_run_on(code, gpu) for code in gpus for gpu in machine.architectures)
    return Assumptions(
        driver=None if is_for_other_gpus else machine.driver,
        gpus=gpus or machine.architectures,
        glibc=machine.glibc if machine.glibc and not is_version_in_range(machine.glibc, _DEFAULT_GLIBC) else None,
    )


def get_initial_assumptions(recipe: Recipe, machine: Machine, gpus: tuple[str, ...] = ()) -> Assumptions:
    """The assumptions of a first lock: this machine's values for the keys that the recipe leaves unset."""
    if recipe.builtin:
        return Assumptions()
    local_assumptions, platform_spec = get_machine_assumptions(machine, gpus), (recipe.linux, recipe.windows)
    return replace(
        local_assumptions,
        driver=None if all(spec.driver for spec in platform_spec) else local_assumptions.driver,
        gpus=() if all(spec.gpus for spec in platform_spec) else local_assumptions.gpus,
    )


def make_local_request(recipe: Recipe, platform: str, assumptions: Assumptions) -> StackRequest:
    """The recipe's request, with this machine replacing the recipe's `[target]`."""
    request = make_stack_request(platform, recipe.get_platform_spec(platform), assumptions)
    return replace(request, gpus=assumptions.gpus or request.gpus, driver=assumptions.driver or request.driver)


def find_machine_conflicts(locked: PlatformLock, assumptions: Assumptions, glibc: str | None) -> tuple[Conflict, ...]:
    conflicts = check_compatibility(
        replace(locked.stack, gpus=assumptions.gpus, driver=assumptions.driver, glibc=glibc)
    ).conflicts
    if not conflicts and glibc and locked.glibc and not is_version_in_range(glibc, f">={locked.glibc}"):
        message = f"the lock's packages need glibc {locked.glibc} or later, not {glibc}"
        return (Conflict(kind="glibc-too-old", message=message, fix="use a newer system", source="their tags"),)
    return conflicts


def make_machine_conflict_error(
    conflicts: tuple[Conflict, ...], recipe: Recipe, platform: str, assumptions: Assumptions
) -> ConflictError:
    """The error for a lock that is incompatible with this machine, with fixes."""
    try:
        stack = select_compatible_stack(make_local_request(recipe, platform, assumptions))
    except ConflictError as error:
        return error
    torch = f" and torch {stack.torch}+{stack.torch_variant}" if stack.torch else ""
    hint = "leave out `--locked`" if recipe.builtin else "run `provision lock --upgrade` on this machine"
    if not recipe.builtin and assumptions.gpus:
        hint = f"put `gpus = {list(assumptions.gpus)}` under `[target]`, and {hint}".replace("'", '"')
    fix = f"the recipe allows CUDA {stack.cuda}{torch}, which fits: {hint}"
    return ConflictError(tuple(replace(conflict, fix=fix) for conflict in conflicts))
