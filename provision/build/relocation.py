"""Rewrites the run paths of a built package, so that they are valid in any environment."""

import os
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from provision.build.target import BuildTarget
from provision.utils import process
from provision.utils.elf import Binary
from provision.utils.errors import RefusedError


def relocate_binary(binary: Binary, unpacked: Path, built_in: Path, target: BuildTarget) -> None:
    """Make the run path relative to where the file will be installed. Entries outside the environment are dropped."""
    parts = binary.path.relative_to(unpacked).parts
    homes = {"scripts": target.python.parent, "data": target.prefix}
    in_data = parts[0].endswith(".data")
    home = homes.get(parts[1], target.site_packages) if in_data else target.site_packages
    installed = home.joinpath(*parts[2 if in_data else 0 : -1])
    entries = []
    for entry in (*binary.run_path, *map(str, get_library_directories(target))):
        directory = Path(os.path.normpath(entry))
        if entry.startswith(("$ORIGIN", "${ORIGIN}")):
            entries.append(entry)
        elif directory.is_relative_to(built_in):  # a library that the project built, and may have packaged
            shipped = [path.parent for name in binary.needed for path in unpacked.rglob(name)]
            entries += [f"$ORIGIN/{os.path.relpath(shipped_path, binary.path.parent)}" for shipped_path in shipped]
        elif directory.is_relative_to(target.prefix) and directory.name != "stubs":
            # Relative to the prefix, so that it is valid in any directory at the depth of site-packages.
            entries.append(
                f"$ORIGIN/{os.path.relpath(target.prefix, installed)}/{directory.relative_to(target.prefix)}"
            )
    set_run_path(binary.path, list(dict.fromkeys(entries)))


def get_library_directories(target: BuildTarget) -> list[Path]:
    torch = [target.site_packages / "torch" / "lib"] if target.has_torch else []
    return [*torch, target.cuda_home / "lib64", target.prefix / "lib"]


def get_tool_path() -> str:
    """A search path that includes the `patchelf` that was installed with provision."""
    return os.pathsep.join(
        [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"), *os.get_exec_path()]
    )


def set_run_path(path: Path, entries: Sequence[str]) -> None:
    patchelf = shutil.which("patchelf", path=get_tool_path()) or "patchelf"
    path.chmod(path.stat().st_mode | 0o200)
    # RPATH, unlike RUNPATH, takes precedence over LD_LIBRARY_PATH.
    if not (result := process.run_process([patchelf, "--force-rpath", "--set-rpath", ":".join(entries), path])).ok:
        raise RefusedError(f"cannot set the run path of `{path.name}`: {result.output.strip()}", "reinstall `patchelf`")
