"""`provision plan`: the selected stack and the reason for each version."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from provision.api._current_lock import get_stale_reason
from provision.api._recipes import find_recipe_or_default
from provision.api._targets import get_initial_assumptions, get_target_platforms, make_machine_conflict_error
from provision.compat.check import check_compatibility
from provision.compat.plan import Choice, Plan, create_plan, describe_stack
from provision.compat.previous import select_nearest_stack
from provision.compat.request import Assumptions, make_stack_request
from provision.compat.stack import Stack
from provision.host.machine import detect_machine
from provision.lock.file import read_lock
from provision.recipe.parse import parse_gpus


def plan(recipe: str | Path | None = None, *, gpus: Sequence[str] = (), environment: str | None = None) -> Plan:
    """Select a stack for each of the recipe's platforms, offline. A conflict is a result, not an error."""
    machine, gpu_architectures = detect_machine(), parse_gpus(gpus)
    loaded_recipe = find_recipe_or_default(recipe, machine, gpu_architectures, environment)
    lock = (
        read_lock(loaded_recipe.lock_path) if not loaded_recipe.builtin and loaded_recipe.lock_path.exists() else None
    )
    assumed = lock.assumed if lock else get_initial_assumptions(loaded_recipe, machine)
    requests = [
        make_stack_request(name, loaded_recipe.get_platform_spec(name), assumed)
        for name in get_target_platforms(loaded_recipe, lock, machine)
    ]
    requests = [replace(request, gpus=gpu_architectures or request.gpus) for request in requests]
    result = create_plan(requests)
    if not (result.ok and lock):
        return result
    is_current = not get_stale_reason(loaded_recipe, lock)
    choices = dict(result.platforms)
    for request in requests:
        if locked := lock.platforms.get(request.platform):
            stack = replace(locked.stack, gpus=request.gpus, driver=request.driver)
            if not is_current:
                stack = select_nearest_stack(locked.stack, request)
            elif conflicts := check_compatibility(stack).conflicts:  # `create` would refuse the lock
                assumptions = Assumptions(driver=request.driver, gpus=request.gpus, glibc=request.glibc)
                choices[request.platform] = replace(choices[request.platform], status="known bad")
                conflicts = make_machine_conflict_error(
                    conflicts, loaded_recipe, request.platform, assumptions
                ).conflicts
                result = replace(result, ok=False, conflicts=(*result.conflicts, *conflicts))
                continue
            choices[request.platform] = _describe_locked_stack(choices[request.platform], stack)
    return replace(result, platforms=choices)


def _describe_locked_stack(unpinned: Choice, stack: Stack) -> Choice:
    """Describe `stack`, which keeps a lock's pins, and say where it differs from the `unpinned` choice."""
    pinned = describe_stack(stack, check_compatibility(stack).status)
    older = [part for part in unpinned.reasons if getattr(pinned, part) != getattr(unpinned, part)]
    reasons = {
        part: f"the lock pins it; `provision lock --upgrade` would try {getattr(unpinned, part)}" for part in older
    }
    return replace(pinned, reasons=unpinned.reasons | reasons)
