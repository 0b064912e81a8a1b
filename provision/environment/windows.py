"""What only Windows needs: an MSVC toolset that fits, and a toolkit in the layout of NVIDIA's installer."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from provision.compat.check import check_compatibility
from provision.compat.compiler_limits import get_toolset_version
from provision.compat.packages import load_package_rules
from provision.compat.plan import ConflictError
from provision.compat.properties import get_cuda_flags
from provision.compat.stack import Compiler, Conflict, Stack
from provision.environment import records
from provision.host.msvc import Toolset, find_installed_toolsets, get_toolset_variables
from provision.standalone.activate import STATE_DIRECTORY
from provision.utils.files import write_atomically
from provision.utils.versions import get_release_series, matches_constraint

_MANIFEST_FILE = "toolkit-files.txt"
# Maps a package's file to its path in the toolkit. The first matching pattern applies.
_DESTINATIONS = (
    (r"include/(?:targets/x64/)?(.+)", "include"),
    (r"lib/(?:x64/)?([^/]+\.lib)", "lib/x64"),
    (r"lib/(?:x64/)?cmake/(.+)", "lib/cmake"),
    (r"bin/(?:x64/|x86_64/)?(.+)", "bin"),
    (r"nvvm/(.+)", "nvvm"),
)
_PROFILE = """\
TOP = $(_HERE_)/..
CICC_PATH = $(TOP)/nvvm/bin
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(CICC_PATH);$(_HERE_);
INCLUDES += "-I$(TOP)/include" "-I$(TOP)/include/cccl" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "/LIBPATH:$(TOP)/lib/x64"
CUDAFE_FLAGS +=
PTXAS_FLAGS +=
"""


def get_msvc_variables(stack: Stack) -> dict[str, str]:
    """The variables of the selected toolset. `PATH` contains only the directories to prepend."""
    return get_toolset_variables(select_toolset(stack, find_installed_toolsets())) | {
        "DISTUTILS_USE_SDK": "1",  # or setuptools enters the newest toolset by itself
        # Without `--use-local-env`, nvcc runs `vcvars64.bat` again for each file.
        "NVCC_APPEND_FLAGS": " ".join(("--use-local-env", *(() if stack.cuda_compiler else get_cuda_flags(stack)))),
        "CC": "cl",
        "CXX": "cl",
        # CMake's default generator picks its own toolset too, and needs NVIDIA's Visual Studio integration.
        "CMAKE_GENERATOR": "Ninja",
    }


def select_toolset(stack: Stack, installed: Sequence[Toolset]) -> Toolset:
    """The compatible toolset with the fewest unverified parts: the locked one if it is installed, else the newest."""
    assert stack.compiler
    locked, compatible, refusals = get_release_series(stack.compiler.version), [], []
    for toolset in installed:
        compatibility = check_compatibility(replace(stack, compiler=Compiler(family="msvc", version=toolset.compiler)))
        if compatibility.conflicts:
            refusals.append(compatibility.conflicts[0])
        elif any(
            matches_constraint(name, stack.toolsets or "*")
            for name in (toolset.compiler, get_release_series(toolset.compiler))
        ):
            compatible.append(
                ((len(compatibility.unverified), get_release_series(toolset.compiler) != locked), toolset)
            )
        else:
            message = f"the recipe asks for `msvc {stack.toolsets}`, not {toolset.compiler}"
            refusals.append(Conflict(kind="host-compiler-not-found", message=message, fix="", source="the recipe"))
    if compatible:
        return min(compatible, key=lambda candidate: candidate[0])[1]
    fix = (
        f"install the MSVC x64 build tools v{get_toolset_version(locked)}: "
        f"Visual Studio Installer, Individual components"
    )
    absent = Conflict(kind="host-compiler-not-found", message="no MSVC toolset is installed", fix=fix, source="vswhere")
    raise ConflictError(tuple(replace(conflict, fix=fix) for conflict in refusals or [absent]))


def link_toolkit(prefix: Path, cuda_home: Path) -> None:
    """Hard links need no privilege, unlike symbolic ones."""
    profile = cuda_home / "bin/nvcc.profile"
    links = {cuda_home / name: source for name, source in _list_toolkit_files(prefix) if cuda_home / name != profile}
    for stale in {Path(file.path) for file in list_linked_files(prefix) or ()} - links.keys():
        stale.unlink(missing_ok=True)
    listing = "".join(f"{path.relative_to(prefix)}\n" for path in sorted([*links, profile]))
    write_atomically(prefix / STATE_DIRECTORY / _MANIFEST_FILE, listing)
    for path, source in links.items():
        if not (path.exists() and path.samefile(source)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.hardlink_to(source)
    write_atomically(profile, _PROFILE)


def list_linked_files(prefix: Path) -> list[records.InstalledFile] | None:
    """The files that `link_toolkit` created. Their content is checked with the package that owns it."""
    listing = prefix / STATE_DIRECTORY / _MANIFEST_FILE
    if not listing.exists():
        return None
    return [records.InstalledFile(str(prefix / name), None) for name in listing.read_text("utf-8").splitlines()]


def _list_toolkit_files(prefix: Path) -> Iterator[tuple[str, Path]]:
    """Newer packages lie under `Library`, those of the nvidia channel through 12.4 in the prefix itself."""
    libraries = (
        name for library in load_package_rules().library.values() for name in (library.conda, library.dev) if name
    )
    managed_prefixes = ("cuda-", "libcudnn", *libraries)
    for record in sorted((prefix / "conda-meta").glob("*.json")):
        for file in (
            records.list_conda_files(prefix, record.stem) or () if record.name.startswith(managed_prefixes) else ()
        ):
            name = os.path.relpath(file.path, prefix).replace(os.sep, "/")
            for pattern, directory in _DESTINATIONS:
                if match := re.fullmatch(f"(?:Library/)?{pattern}", name, re.IGNORECASE):
                    yield f"{directory}/{match[1]}", Path(file.path)
                    break
