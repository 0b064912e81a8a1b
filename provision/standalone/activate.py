"""Applies an environment's stored activation to a process's variables.

`provision run` starts with this before anything else loads, and a copy lets the environment's own Python activate
itself. So it imports nothing that Python has not loaded already, and suits old Pythons.
"""

import os

PREFIX_VARIABLE = "PROVISION_ENV"
STATE_DIRECTORY = "provision-meta"
DIRTY_MARKER = "dirty"
ACTIVATION_FILE = "activation.tsv"
LINK_FILE = "link"  # holds the path of the project's link, where the prefix is stored outside the project
DEFAULT_PREFIX = os.path.join(".provision", "env")
# A library path that holds one of these would shadow the environment's own.
SHADOWING_LIBRARIES = ("libcudart.so", "libcublas.so", "libcudnn.so", "libnvJitLink.so", "libnccl.so", "libtorch.so")


def is_copied_link(path: str) -> bool:
    """Whether `path` is a copy of the link through which another project, which still exists, uses its prefix."""
    try:
        with open(os.path.join(path, STATE_DIRECTORY, LINK_FILE), "rb") as file:
            original = os.fsdecode(file.read())
    except OSError:
        return False
    directory, name = os.path.split(os.path.abspath(path))
    is_other_link = os.path.islink(path) and os.path.join(os.path.realpath(directory), name) != original
    return is_other_link and name == os.path.basename(original) and os.path.realpath(original) == os.path.realpath(path)


def read_activation_rows(prefix: str) -> "list[list[str]]":
    """Each is an operation, a variable and a value."""
    with open(os.path.join(prefix, STATE_DIRECTORY, ACTIVATION_FILE), encoding="utf-8") as file:
        return [line.rstrip("\n").split("\t", 2) for line in file]


def read_activation(prefix: str) -> "list[list[str]] | None":
    """Return None unless `prefix` is a complete environment at its original path."""
    try:
        rows = read_activation_rows(prefix)
    except (OSError, ValueError):
        return None
    in_place = ["set", PREFIX_VARIABLE, os.path.realpath(prefix)] in rows and not is_copied_link(prefix)
    return rows if in_place and not os.path.exists(os.path.join(prefix, STATE_DIRECTORY, DIRTY_MARKER)) else None


def apply_activation(rows: "list[list[str]]", inherited: "dict[str, str]") -> "dict[str, str]":
    variables = dict(inherited)
    for operation, name, value in rows:
        remaining_entries = [entry for entry in variables.pop(name, "").split(os.pathsep) if entry]
        if operation == "set":
            variables[name] = value
        elif operation == "prepend":
            variables[name] = os.pathsep.join(dict.fromkeys([*value.split(os.pathsep), *remaining_entries]))
        elif operation == "filter":
            directories = [directory for directory in remaining_entries if not _has_shadowing_library(directory)]
            if directories:
                variables[name] = os.pathsep.join(directories)
    return variables


def activate_current_process(relative_prefix: str) -> None:
    """For editors and notebooks. What a user changes after activating is left alone."""
    prefix = os.path.realpath(os.path.join(os.path.dirname(__file__), relative_prefix))
    _load_cxx_runtime(prefix)
    rows = read_activation(prefix) if os.environ.get(PREFIX_VARIABLE) != prefix else None
    if rows:
        variables = apply_activation(rows, dict(os.environ))
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)


def _load_cxx_runtime(prefix: str) -> None:
    """Otherwise torch's libraries load the system's copy first, which may be too old for the environment's gcc."""
    for name in ("libgcc_s.so.1", "libstdc++.so.6"):
        path = os.path.join(prefix, "lib", name)
        if os.path.exists(path):
            try:
                import _ctypes

                _ctypes.dlopen(path, os.RTLD_LAZY)
            except (ImportError, OSError):
                return


def _has_shadowing_library(directory: str) -> bool:
    """A directory with the driver's own library stays: containers and clusters find the driver by it."""
    try:
        names = os.listdir(directory)
    except OSError:
        return False
    return "libcuda.so.1" not in names and any(name.startswith(SHADOWING_LIBRARIES) for name in names)
