"""Conda packages that hold different versions of one file. rattler installs one and moves the other aside."""

import filecmp
import os
import re
from pathlib import Path

from provision.compat.stack import Conflict
from provision.environment.model import Environment
from provision.environment.records import list_conda_files

_CODE_FILE = re.compile(r".*\.(so[.\d]*|a|dll|exe|pyd|h|hpp|cuh)|bin/[^/]+|.*/site-packages/[^/]+/[^/]+\.py")


def find_clobber_conflicts(environment: Environment) -> tuple[Conflict, ...]:
    """One conflict for each package that lost a library, a program, a header or a module to another."""
    conflicts, packages = [], {package.name: package for package in environment.locked.conda}
    for directory in sorted((environment.prefix / "__clobbers__").glob("*/")):
        names = (path.relative_to(directory).as_posix() for path in sorted(directory.rglob("*")) if not path.is_dir())
        names = (name for name in names if _CODE_FILE.fullmatch(name))
        name = next((name for name in names if not _is_same_file(directory / name, environment.prefix / name)), None)
        if name is None or directory.name not in packages:
            continue
        path = str(environment.prefix / name)
        owners = [
            package
            for package in packages.values()
            if package.name == directory.name
            or any(file.path == path for file in list_conda_files(environment.prefix, package.stem) or ())
        ]
        fix = "remove one of them from `conda`, or require versions of both that were built for each other"
        for package in owners:
            # conda-forge splits `NAME` into `NAME` and `libNAME`; releases before the split hold the library too.
            if packages.get(f"lib{package.name}") in owners:
                fix = f'add `"{package.name} >{package.version}"` to `conda` under `[dependencies]`'
        listing = " and ".join(f"{package.name} {package.version}" for package in owners)
        message = f"the conda packages {listing} hold different versions of `{name}`"
        conflicts.append(Conflict(kind="conda-file-conflict", message=message, fix=fix, source="their file lists"))
    return tuple(conflicts)


def _is_same_file(first: Path, second: Path) -> bool:
    if first.is_symlink() or second.is_symlink():
        return first.is_symlink() and second.is_symlink() and os.readlink(first) == os.readlink(second)
    return second.is_file() and filecmp.cmp(first, second, shallow=False)
