"""Selecting a stack when a lock already pins one. `plan`, `lock` and `create` share this decision."""

from msgspec.structs import replace

from provision.compat.check import check_compatibility
from provision.compat.plan import select_compatible_stack
from provision.compat.request import StackRequest
from provision.compat.selection import select_stack
from provision.compat.stack import Stack
from provision.recipe.model import CompilerSpec
from provision.utils.versions import matches_constraint


def select_nearest_stack(previous: Stack | None, request: StackRequest, upgrade: frozenset[str] = frozenset()) -> Stack:
    """Keep each part of the previous stack that the recipe still allows and that still works with the rest."""
    best = select_compatible_stack(request)
    if not previous:
        return best
    old, requested = previous, request.stack
    pins: list[dict[str, object]] = []
    if old.torch and requested.torch and "torch" not in upgrade and matches_constraint(old.torch, requested.torch):
        pins.append({"torch": old.torch})
        if not requested.torch_variant and (
            not requested.cuda or matches_constraint(old.torch_cuda or "0", requested.cuda)
        ):
            pins.append({"torch_variant": old.torch_variant})
    if (
        old.cuda
        and not requested.torch
        and "cuda" not in upgrade
        and matches_constraint(old.cuda, requested.cuda or "*")
    ):
        pins.append({"cuda": old.cuda})
    if old.python and "python" not in upgrade and matches_constraint(old.python, requested.python or "*"):
        pins.append({"python": old.python})
    for key in ("compiler", "cuda_compiler"):
        previous_value, constraint, current_value = getattr(old, key), getattr(requested, key), getattr(best, key)
        same_family = (
            previous_value
            and current_value
            and previous_value.family == current_value.family
            and previous_value.family not in upgrade
        )
        if same_family and matches_constraint(previous_value.version, constraint.version if constraint else "*"):
            pins.append({key: CompilerSpec(family=previous_value.family, version=previous_value.version)})
    for pin in pins:
        pinned = replace(request, stack=replace(request.stack, **pin))
        if not (stack := select_stack(pinned, only_working=True)) or len(check_compatibility(stack).unverified) > len(
            check_compatibility(best).unverified
        ):
            continue
        # Keeping a Python or a compiler must not change which torch wheel or toolkit is installed.
        is_minor_part = pin.keys() <= {"python", "compiler", "cuda_compiler"}
        if not is_minor_part or (stack.torch, stack.torch_variant, stack.cuda) == (
            best.torch,
            best.torch_variant,
            best.cuda,
        ):
            request, best = pinned, stack
    same_torch = (best.torch, best.torch_variant) == (old.torch, old.torch_variant)
    return replace(best, torch_on_pypi=old.torch_on_pypi and same_torch)
