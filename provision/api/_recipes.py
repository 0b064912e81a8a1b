"""The built-in recipes and their compatibility with this machine."""

from pathlib import Path

import msgspec

from provision.api._targets import (
    get_machine_assumptions,
    get_supported_platform,
    make_local_request,
    supports_platform,
)
from provision.compat.check import check_compatibility
from provision.compat.plan import select_compatible_stack
from provision.compat.request import Assumptions
from provision.compat.selection import select_stack
from provision.host.machine import Machine, detect_machine
from provision.recipe.find import (
    find_project_recipe,
    find_recipe,
    list_builtin_names,
    read_builtin_recipes,
)
from provision.recipe.model import Recipe
from provision.utils.errors import RefusedError
from provision.utils.platforms import PLATFORMS
from provision.utils.versions import parse_version


class BuiltinRecipe(msgspec.Struct, frozen=True, kw_only=True):
    """`reason` is set if the recipe is incompatible with this machine."""

    name: str
    description: str
    platforms: tuple[str, ...]
    locked: bool
    fits: bool
    reason: str | None = None


def list_recipes() -> tuple[BuiltinRecipe, ...]:
    """The built-in recipes, and whether each fits this machine."""
    machine = detect_machine()
    return tuple(
        BuiltinRecipe(
            name=recipe.name,
            description=recipe.description,
            platforms=recipe.platforms,
            locked=recipe.lock_path.exists(),
            fits=not (
                reason := _get_incompatibility_reason(recipe, machine.platform, get_machine_assumptions(machine))
            ),
            reason=reason,
        )
        for recipe in read_builtin_recipes()
    )


def find_recipe_or_default(
    name: str | Path | None, machine: Machine, gpus: tuple[str, ...], environment: str | None = None
) -> Recipe:
    """Without any recipe, return the newest compatible built-in torch recipe."""
    if name is not None or environment or find_project_recipe():
        return find_recipe(name, environment)
    platform, local_platform = get_supported_platform(machine), get_machine_assumptions(machine, gpus)
    names = [name for name in list_builtin_names() if name.startswith("torch-")]
    names.sort(key=lambda name: (parse_version(name.split("-")[1]), name), reverse=True)
    reasons = []
    for recipe in map(find_recipe, names):
        reason = _get_incompatibility_reason(recipe, platform, local_platform)
        if (
            not reason
            and check_compatibility(
                select_compatible_stack(make_local_request(recipe, platform, local_platform))
            ).status
            == "known good"
        ):
            return recipe
        reasons.append(reason)
    message = f"no built-in torch stack fits this machine: {next(filter(None, reversed(reasons)), 'none is verified')}"
    raise RefusedError(message, "write a recipe with `provision init`, or name the GPU to build for with `--gpu`")


def _get_incompatibility_reason(recipe: Recipe, platform: str, assumptions: Assumptions) -> str | None:
    if platform not in PLATFORMS or not supports_platform(recipe, platform):
        return f"it is for {', '.join(recipe.platforms)}"
    request = make_local_request(recipe, platform, assumptions)
    stack = select_stack(request, only_working=True) or select_stack(request)
    return next((conflict.message for conflict in check_compatibility(stack).conflicts), None) if stack else None
