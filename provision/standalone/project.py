"""Finds a project and its environments, tasks and changed inputs.

`provision run` uses this before anything else loads, so it imports nothing that Python has not loaded already.
"""

import os

from .activate import DEFAULT_PREFIX, PREFIX_VARIABLE, STATE_DIRECTORY, is_copied_link

RECIPE_FILE = "provision.toml"
# Both hold NUL-separated entries.
INPUTS_FILE = "inputs"  # `STATE PATH` of the recipe, the native sources and the lock
TASKS_FILE = "tasks"  # the project's directory, then `NAME COMMAND` of each task


def get_relative_prefix(environment: "str | None") -> str:
    return f"{DEFAULT_PREFIX}-{environment}" if environment else DEFAULT_PREFIX


def find_upwards(name: str) -> "str | None":
    """The path `name` in the current directory, or in the nearest parent where this user owns it."""
    if os.path.exists(name):
        return name
    directory = os.getcwd()
    while directory != os.path.dirname(directory):
        directory = os.path.dirname(directory)
        path = os.path.join(directory, name)
        # Another user could plant one in a shared directory such as /tmp.
        if os.path.exists(path) and (os.name == "nt" or os.lstat(path).st_uid == os.getuid()):
            return path
    return None


def find_default_prefix(environment: "str | None" = None) -> str:
    """The environment of this directory, else the active one, else that of the surrounding project."""
    relative = get_relative_prefix(environment)
    if os.path.isdir(relative):
        return relative
    if not environment and os.environ.get(PREFIX_VARIABLE):
        return os.environ[PREFIX_VARIABLE]
    recipe = find_upwards(RECIPE_FILE)
    return os.path.join(os.path.dirname(recipe), relative) if recipe else find_upwards(relative) or relative


def get_file_state(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return "missing"
    return f"{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_size}"


def find_outdated_recipe(prefix: str, environment: "str | None" = None) -> "str | None":
    """The recipe beside the `.provision` directory of `prefix`, if it or another recorded input has changed."""
    inputs = [entry.split(" ", 1) for entry in _read_entries(prefix, INPUTS_FILE)]
    recipe = inputs[0][1] if inputs else ""
    own_prefix = os.path.join(os.path.dirname(recipe), get_relative_prefix(environment))
    is_own = os.path.isfile(recipe) and os.path.realpath(own_prefix) == os.path.realpath(prefix)
    is_outdated = is_own and any(get_file_state(path) != state for state, path in inputs)
    return recipe if is_outdated and not is_copied_link(prefix) else None


def expand_task(prefix: str, command: "list[str]") -> "tuple[list[str], str | None]":
    """If `command` starts with a task's name, return its command line and its working directory."""
    directory, *entries = _read_entries(prefix, TASKS_FILE) or [""]
    script = next((entry.split(" ", 1)[1] for entry in entries if entry.split(" ", 1)[0] == command[0]), None)
    if script is None:
        return command, None
    if os.name == "nt":  # cmd would interpret the arguments
        import shlex

        return [*shlex.split(script.replace("\\", "\\\\")), *command[1:]], directory
    return ["/bin/sh", "-c", f'{script} "$@"' if command[1:] else script, *command], directory


def _read_entries(prefix: str, name: str) -> "list[str]":
    try:
        with open(os.path.join(prefix, STATE_DIRECTORY, name), "rb") as file:
            return [entry for entry in os.fsdecode(file.read()).split("\0") if entry]
    except OSError:
        return []
