"""Locates the project directories of extensions, and reads their requirements without running them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from provision.compat.projects import get_project_rules
from provision.compat.properties import TORCH_FAMILY
from provision.compat.stack import Stack
from provision.lock.extension import LockedExtension
from provision.lock.model import Lock
from provision.pypi.project import Project, is_project, parse_requirements, read_project
from provision.recipe.model import Extension, Recipe
from provision.utils.errors import InputError, RefusedError
from provision.utils.platforms import PLATFORMS, is_windows

# A project's bounds on these assume an isolated build. This build must use the run-time versions.
_AS_INSTALLED = (*TORCH_FAMILY, "numpy")


def find_changed_checkouts(recipe: Recipe, lock: Lock) -> list[str]:
    """The path extensions whose requirements differ from the lock, which the recipe digest does not cover."""
    changed = set()
    for platform, extensions in lock.extensions.items():
        extensions_by_name = {extension.name: extension for extension in recipe.get_platform_spec(platform).extensions}
        for locked in extensions:
            if (extension := extensions_by_name.get(locked.entry)) and has_checkout(extension, recipe):
                project = read_project(get_checkout_directory(extension, recipe))
                current = describe_extension(
                    extension, project, lock.platforms[platform].stack, set(extensions_by_name)
                )
                if (current.requires, current.build_requires) != (locked.requires, locked.build_requires):
                    changed.add(locked.name)
    return sorted(changed)


def has_checkout(extension: Extension, recipe: Recipe) -> bool:
    """Whether the extension has a path and its project exists. An environment from a pack has no checkouts."""
    return bool(extension.path) and is_project(
        _resolve_checkout_path(extension, recipe) / (extension.subdirectory or "")
    )


def get_checkout_directory(extension: Extension, recipe: Recipe) -> Path:
    """The project's directory, for a path extension."""
    if not (directory := _resolve_checkout_path(extension, recipe)).is_dir():
        problem = "is not a directory" if directory.exists() else "does not exist"
        hint = f"a path starts from the directory of `{recipe.path}`"
        raise InputError(f"the path of `{extension.name}`, `{directory}`, {problem}", hint)
    return get_project_directory(extension, directory)


def get_project_directory(extension: Extension, root: Path) -> Path:
    if not (directory := root / (extension.subdirectory or "")).is_dir():
        raise InputError(
            f"`{extension.name}` has no directory `{extension.subdirectory}`", "correct its `subdirectory`"
        )
    return directory


def describe_extension(
    extension: Extension, project: Project, stack: Stack, others: set[str] | None
) -> LockedExtension:
    """What it needs on `stack`, by its own word, the recipe's and the project data's.

    For a lock, a requirement that is given by URL must be among `others`, the recipe's extensions.
    """
    name = project.name or extension.name
    known = get_project_rules(name, project.version, stack.cuda)
    lists = (
        (*project.requires, *known.requires, *extension.requires),
        (*project.build_requires, *known.build_requires, *extension.build_requires),
    )
    requires, build_requires = (list(_filter_requirements(name, lines, stack, others)) for lines in lists)
    for needed in build_requires:
        needed.name = needed.name.removeprefix("oldest-supported-")
        if needed.name in _AS_INSTALLED:
            needed.specifier = SpecifierSet()
    if not stack.torch and any(needed.name == "torch" for needed in (*requires, *build_requires)):
        raise RefusedError(f"`{extension.name}` needs torch, and the stack has none", 'set `torch = "*"` in `[stack]`')
    return LockedExtension(
        name=name,
        listed_as=extension.name if extension.name != name else None,
        version=project.version,
        requires=tuple(sorted(set(map(str, requires)))),
        build_requires=tuple(sorted(set(map(str, build_requires)))),
    )


def make_marker_environment(stack: Stack) -> dict[str, str]:
    assert stack.platform and stack.python
    windows = is_windows(stack.platform)
    return {
        "os_name": "nt" if windows else "posix",
        "sys_platform": "win32" if windows else "linux",
        "platform_system": "Windows" if windows else "Linux",
        "platform_machine": "AMD64" if windows else PLATFORMS[stack.platform].machine,
        "python_version": ".".join(stack.python.split(".")[:2]),
        "python_full_version": ".".join([*stack.python.split("."), "0"][:3]),
    }


def _filter_requirements(
    owner: str, lines: Iterable[str], stack: Stack, others: set[str] | None
) -> Iterator[Requirement]:
    markers = make_marker_environment(stack)
    for needed in map(Requirement, parse_requirements(lines, owner)):
        if needed.name == owner or (needed.marker and not needed.marker.evaluate(markers)):
            continue
        if needed.url and others is not None and needed.name not in others:
            message = f"`{owner}` requires `{needed.name}` from a URL, and a lock names no server"
            raise InputError(message, f"add `{needed.name}` to `[extensions]`, from `{needed.url}`")
        needed.marker = needed.url = None
        yield needed


def _resolve_checkout_path(extension: Extension, recipe: Recipe) -> Path:
    return (recipe.path.parent / os.path.expanduser(extension.path or "")).resolve()
