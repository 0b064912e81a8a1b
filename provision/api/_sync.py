"""Selects a project's environment, and keeps it up to date before `run` and `shell` use it."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from provision.host.machine import detect_platform
from provision.recipe.find import find_recipe
from provision.recipe.model import Recipe
from provision.standalone import project
from provision.standalone.activate import STATE_DIRECTORY
from provision.utils.errors import InputError
from provision.utils.events import Listener
from provision.utils.files import write_atomically
from provision.utils.platforms import PLATFORMS

_NATIVE_SUFFIXES = (".cu", ".cuh", ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".inl", ".pyx", ".cmake")
_BUILD_FILES = ("setup.py", "setup.cfg", "pyproject.toml", "CMakeLists.txt")


def select_prefix(prefix: str | Path | None, environment: str | None) -> str | Path:
    """Return `prefix`, else the prefix of the project's environment `environment`, else the default one."""
    if prefix is not None and environment:
        raise InputError("`--prefix` and `--environment` both select an environment", "leave out one or the other")
    if environment and not os.path.isdir(path := project.find_default_prefix(environment)):
        find_recipe(None, environment)  # reports a name that the recipe lacks
        raise InputError(f"there is no environment at `{path}`", f"run `provision create --environment {environment}`")
    return project.find_default_prefix(environment) if prefix is None else prefix


def snapshot_inputs(recipe: Recipe) -> list[str]:
    """The state of `recipe`, of its patches, and of the native sources of its editable extensions."""
    paths = [recipe.path]
    extensions = recipe.get_platform_spec(detect_platform()).extensions if detect_platform() in PLATFORMS else ()
    for extension in extensions:
        paths += [recipe.path.parent / os.path.expanduser(name) for name in extension.patches]
        if extension.editable:
            from provision.build.source_tree import list_source_files
            from provision.resolve.checkouts import get_checkout_directory, has_checkout

            if has_checkout(extension, recipe):
                files = list_source_files(get_checkout_directory(extension, recipe))
                paths += [path for path in files if path.suffix in _NATIVE_SUFFIXES or path.name in _BUILD_FILES]
    return _format_states(paths)


def record_project(prefix: Path, recipe: Recipe, snapshot: list[str]) -> None:
    """Store the inputs and tasks. `snapshot` was taken before the build, so an edit during it counts as a change."""
    tasks = (f"{name} {command}" for name, command in recipe.tasks.items())
    entries_by_file = {
        project.INPUTS_FILE: [] if recipe.builtin else [*snapshot, *_format_states([recipe.lock_path])],
        project.TASKS_FILE: [str(recipe.path.absolute().parent), *tasks] if recipe.tasks else [],
    }
    for name, entries in entries_by_file.items():
        path, content = prefix / STATE_DIRECTORY / name, os.fsencode("\0".join(entries))
        with suppress(OSError):  # the environment may be read-only, or removed concurrently
            if content != (path.read_bytes() if path.exists() else b""):
                write_atomically(path, content)


def sync_project_environment(prefix: str | Path, environment: str | None, listener: Listener) -> None:
    """Run `create`, without the probes, if the recorded inputs of `prefix` have changed."""
    if recipe_path := project.find_outdated_recipe(str(prefix), environment):
        from provision.api._create import create

        create(recipe_path, prefix=prefix, environment=environment, verify=False, listener=listener)


def _format_states(paths: Iterable[Path]) -> list[str]:
    return [f"{project.get_file_state(str(path))} {path.absolute()}" for path in paths]
