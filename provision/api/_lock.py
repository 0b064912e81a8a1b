"""`lock`: writing and checking lockfiles."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec.structs import replace
from packaging.utils import canonicalize_name

from provision.api._current_lock import get_stale_reason, make_resolve_options, read_optional_lock
from provision.api._targets import get_initial_assumptions
from provision.host.machine import detect_machine
from provision.lock.changes import Change, diff_locks
from provision.lock.file import DamagedLockError, write_lock
from provision.lock.model import Lock
from provision.recipe.find import (
    DEFAULT_RECIPE,
    find_recipe,
    get_builtin_directory,
    list_builtin_names,
    list_environment_recipes,
)
from provision.recipe.model import Recipe
from provision.recipe.parse import parse_gpus
from provision.utils.errors import InputError, suggest_name
from provision.utils.events import Listener, Notice, ignore_event

if TYPE_CHECKING:
    from provision.conda.solve import CondaSolver

_PARTS = ("cuda", "gcc", "clang", "msvc")


class LockOutcome(msgspec.Struct, frozen=True, kw_only=True):
    """The result for one recipe's lock. `reason` is set if the lock is stale or was skipped."""

    recipe: str
    path: str
    status: Literal["written", "unchanged", "current", "stale", "skipped"]
    reason: str | None = None
    changes: tuple[Change, ...] = ()


class Locked(msgspec.Struct, frozen=True, kw_only=True):
    ok: bool
    locks: tuple[LockOutcome, ...]


class LockOptions(msgspec.Struct, frozen=True, kw_only=True):
    upgrade: bool
    packages: tuple[str, ...]
    exclude_newer: str | None
    gpus: tuple[str, ...] = ()
    offline: bool


def lock(
    *recipes: str | Path,
    all_recipes: bool = False,
    check: bool = False,
    upgrade: bool = False,
    upgrade_packages: Sequence[str] = (),
    exclude_newer: str | None = None,
    gpus: Sequence[str] = (),
    environment: str | None = None,
    offline: bool = False,
    listener: Listener = ignore_event,
) -> Locked:
    """Write each recipe's lock, preserving its pins. With `check`, only report whether it is current, offline."""
    if all_recipes and recipes:
        raise InputError("`--all` takes no recipe", "leave out one or the other")
    if check and (upgrade or upgrade_packages or exclude_newer or gpus):
        raise InputError(
            "`--check` changes nothing, so it takes no `--upgrade`, `--exclude-newer` or `--gpu`", "leave them out"
        )
    loaded_recipes = _find_all_recipes() if all_recipes else [find_recipe(name) for name in recipes or [None]]
    if environment:
        loaded_recipes = [find_recipe(recipe.path, environment) for recipe in loaded_recipes]
    else:
        loaded_recipes = [variant for recipe in loaded_recipes for variant in list_environment_recipes(recipe)]
    outcomes, selected_recipes = [], []
    for recipe in loaded_recipes:
        if all_recipes and not recipe.lock_path.exists() and _is_builtin(recipe):
            listener(Notice(text=f"skipping {recipe.path.stem}: it ships unlocked"))
            outcomes.append(_make_outcome(recipe, "skipped", "it ships unlocked"))
        else:
            selected_recipes.append(recipe)
    if check:
        outcomes += map(_check_lock, selected_recipes)
    else:
        lock_options = LockOptions(
            upgrade=upgrade,
            packages=tuple(upgrade_packages),
            exclude_newer=exclude_newer,
            gpus=parse_gpus(gpus),
            offline=offline,
        )
        outcomes += _write_locks(selected_recipes, lock_options, listener)
    return Locked(ok=all(outcome.status != "stale" for outcome in outcomes), locks=tuple(outcomes))


def _check_lock(recipe: Recipe) -> LockOutcome:
    reason = get_stale_reason(recipe, read_optional_lock(recipe.lock_path))
    return _make_outcome(recipe, "stale" if reason else "current", reason)


def _write_locks(recipes: Sequence[Recipe], lock_options: LockOptions, listener: Listener) -> list[LockOutcome]:
    from provision.conda.solve import CondaSolver

    existing = [_read_previous_lock(recipe, lock_options) for recipe in recipes]
    upgraded = _resolve_package_names(
        lock_options.packages, [existing_lock for existing_lock in existing if existing_lock]
    )
    solver = CondaSolver(offline=lock_options.offline)
    return [
        _write_lock(*pair, lock_options, upgraded, solver, listener) for pair in zip(recipes, existing, strict=True)
    ]


def _write_lock(
    recipe: Recipe,
    old: Lock | None,
    lock_options: LockOptions,
    upgraded: frozenset[str],
    solver: "CondaSolver",
    listener: Listener,
) -> LockOutcome:
    from provision.resolve.recipe import resolve_recipe

    source = replace(
        recipe, builtin=_is_builtin(recipe), platforms=recipe.platforms or tuple(old.platforms if old else ())
    )
    resolve_options = make_resolve_options(source, None if lock_options.upgrade else old, offline=lock_options.offline)
    resolve_options = replace(
        resolve_options, upgrade=upgraded, exclude_newer=lock_options.exclude_newer or resolve_options.exclude_newer
    )
    if lock_options.gpus:
        if recipe.linux.gpus or recipe.windows.gpus:
            raise InputError(f"`{recipe.name}` sets `gpus` under `[target]`", "change it there, and leave out `--gpu`")
        assumed = get_initial_assumptions(recipe, detect_machine(), lock_options.gpus)
        resolve_options = replace(resolve_options, assumed=assumed)
    new = resolve_recipe(recipe, resolve_options, listener, solver)
    if new == old:
        return _make_outcome(recipe, "unchanged")
    if recipe.builtin and recipe.path.parent.parent.name == "builtin":
        message = f"the lock of `{recipe.name}` is part of the installed `provision`"
        raise InputError(message, f"copy `{recipe.path}` to `provision.toml`, and lock that")
    write_lock(new, recipe.lock_path)
    return msgspec.structs.replace(_make_outcome(recipe, "written"), changes=diff_locks(old, new))


def _read_previous_lock(recipe: Recipe, lock_options: LockOptions) -> Lock | None:
    try:
        return read_optional_lock(recipe.lock_path)
    except DamagedLockError:
        if lock_options.upgrade:
            return None
        raise


def _resolve_package_names(requested_names: Sequence[str], locks: Sequence[Lock]) -> frozenset[str]:
    """Map `requested_names` to the package names as `locks` spell them."""
    platforms = [locked_platform for lock in locks for locked_platform in lock.platforms.values()]
    names = {package.name for locked_platform in platforms for package in locked_platform.conda}
    names |= {wheel.name for locked_platform in platforms for wheel in locked_platform.wheels}
    names |= {
        name for lock in locks for pins in lock.extensions.values() for pin in pins for name in (pin.name, pin.entry)
    }
    names |= set(_PARTS)
    for name in requested_names if locks else ():
        if canonicalize_name(name) not in map(canonicalize_name, names):
            raise InputError(f"`--upgrade-package`: the lock has no `{name}`", suggest_name(name, sorted(names)))
    return frozenset(name for name in names if canonicalize_name(name) in map(canonicalize_name, requested_names))


def _find_all_recipes() -> list[Recipe]:
    """The recipes of the working directory and of `./recipes`."""
    paths = [*Path().glob(DEFAULT_RECIPE.name), *sorted(Path("recipes").glob("*.toml"))]
    paths += sorted(path for path in Path().glob("*.toml") if path not in paths and _is_recipe(path))
    if not paths:
        raise InputError("`--all`: there is no recipe here or in `./recipes`", "run it in the project's directory")
    return [find_recipe(path) for path in paths]


def _is_recipe(path: Path) -> bool:
    """Whether `path` is a recipe, even a malformed one, and not another tool's TOML file."""
    if _has_provision_lock(path) or re.search(
        rb"(?m)^(\xef\xbb\xbf)?\s*\[((linux|windows)\.)?stack\]", path.read_bytes()
    ):
        return True
    with suppress(InputError):
        recipe = find_recipe(path)
        return recipe != Recipe(path=path)
    return False


def _has_provision_lock(recipe: Path) -> bool:
    lock_path = recipe.with_suffix(".lock")
    return lock_path.is_file() and b"recipe_digest = " in lock_path.read_bytes()[:4096]


def _is_builtin(recipe: Recipe) -> bool:
    """Whether the recipe is built in, also if it is given by its path in a checkout."""
    shipped = get_builtin_directory() / recipe.path.name
    in_recipes = recipe.path.absolute().parent.name == "recipes" and recipe.path.stem in list_builtin_names()
    is_in_checkout = (recipe.path.absolute().parent.parent / "provision/__init__.py").is_file()
    return recipe.builtin or (in_recipes and is_in_checkout and shipped.read_bytes() == recipe.path.read_bytes())


def _make_outcome(
    recipe: Recipe, status: Literal["written", "unchanged", "current", "stale", "skipped"], reason: str | None = None
) -> LockOutcome:
    path = recipe.lock_path
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return LockOutcome(recipe=recipe.name, path=str(shown), status=status, reason=reason)
