"""The toolkit view: one ordinary `CUDA_HOME`, made of links into conda packages and torch's wheels."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from provision.compat.conditions import has_cuda_mismatch
from provision.compat.packages import find_libraries_in_wheels, load_package_rules
from provision.environment import records
from provision.environment.model import Environment
from provision.utils.platforms import PLATFORMS

# These must be of nvcc's own release, so a wheel never supplies them.
_COMPILER_HEADERS = ("cccl", "crt", "cub", "cuda", "nv", "thrust")
_HOST_TOOLS = ("gcc", "g++", "cc", "c++", "cpp", "as", "ld", "ar", "nm", "ranlib", "strip", "objcopy")
_TOP_LEVEL_ENTRY = r"(bin/[^/]+|nvvm)(?:/.*)?"
_LIBRARY = r"lib(?:64)?/((?:stubs/)?lib[^/]+|cmake/[^/]+)(?:/.*)?"
_HEADER = r"include/([^/_][^/]*|_[^/]*\.h)(?:/.*)?"
# Beside a link to nvcc there must be a real profile, or nvcc finds no header.
_PROFILE = """\
TOP = $(_HERE_)/..
CICC_PATH = $(TOP)/nvvm/bin
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
LD_LIBRARY_PATH += $(TOP)/nvvm/lib64:
PATH += $(CICC_PATH):$(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64" "-L$(TOP)/lib64/stubs"
CUDAFE_FLAGS +=
PTXAS_FLAGS +=
"""
_CCCL = 'SYSTEM_INCLUDES += "-isystem" "$(TOP)/include/cccl" $(_SPACE_)\n'  # CMake refuses it if it does not exist


def build_toolkit_view(environment: Environment, *, with_wheels: bool = True) -> dict[Path, Path | str]:
    """Each path of the view, with the file that it links to, or its text."""
    entries: dict[str, Path] = {"lib": environment.cuda_home / "lib64"}
    for name, source in (*_list_conda_entries(environment), *(_list_wheel_entries(environment) if with_wheels else ())):
        entries.setdefault(name, source)
    # Wheels cannot hold links, so they lack the names that `-l` looks for.
    for name, source in sorted(entries.items()):
        if versioned := re.fullmatch(r"(lib64/lib[^/]+\.so)(\.\d+)+", name):
            entries.setdefault(versioned[1], source)
    # Meson looks for the layout of NVIDIA's installer.
    target = f"targets/{PLATFORMS[environment.platform].cuda_target}"
    entries |= {f"{target}/include": environment.cuda_home / "include", f"{target}/lib": entries["lib"]}
    # nvcc runs whichever `gcc` is first on the path.
    entries |= {f"bin/{name}": tool for name in _HOST_TOOLS if (tool := environment.get_gcc_tool(name)).exists()}
    view: dict[str, Path | str] = {**entries, "bin/nvcc.profile": _PROFILE + _CCCL * ("include/cccl" in entries)}
    return {environment.cuda_home / name: content for name, content in view.items()}


def _list_conda_entries(environment: Environment) -> Iterator[tuple[str, Path]]:
    """Newer packages keep headers and libraries under `targets/`, older ones and cuDNN in the prefix itself."""
    libraries = {
        name for library in load_package_rules().library.values() for name in (library.conda, library.dev) if name
    }
    files = [
        file.path
        for package in environment.locked.conda
        if package.name.startswith(("cuda-", "libcudnn", *libraries))
        for file in records.list_conda_files(environment.prefix, package.stem) or ()
    ]
    for top in _match_paths(_TOP_LEVEL_ENTRY, environment.prefix, files):
        yield top[1], environment.prefix / top[1]
    for root in (environment.prefix / "targets" / PLATFORMS[environment.platform].cuda_target, environment.prefix):
        yield from _list_headers_and_libraries(root, files)


def _list_wheel_entries(environment: Environment) -> Iterator[tuple[str, Path]]:
    stack, names = environment.stack, [wheel.name for wheel in environment.locked.wheels]
    used = list(find_libraries_in_wheels(stack, names).values())
    if stack.torch and not has_cuda_mismatch(stack):
        used = [name for name in names if name.startswith("nvidia-")]
    installed = records.find_distributions(environment.site_packages)
    files = [
        file.path
        for name in used
        for directory in installed[name]
        for file in records.list_wheel_files(directory) or ()
    ]
    for root in sorted(environment.site_packages.glob("nvidia/*/")):
        for name, source in _list_headers_and_libraries(root, files):
            if name.removeprefix("include/") not in _COMPILER_HEADERS:
                yield name, source


def _list_headers_and_libraries(root: Path, files: list[str]) -> Iterator[tuple[str, Path]]:
    for pattern, directory in ((_HEADER, "include"), (_LIBRARY, "lib64")):
        for matched_path in _match_paths(pattern, root, files):
            yield f"{directory}/{matched_path[1]}", root / matched_path[0][: matched_path.end(1)]


def _match_paths(pattern: str, root: Path, files: Iterable[str]) -> Iterable[re.Match[str]]:
    """One match for each distinct first group, among the files under `root`."""
    start, match = f"{root}{os.sep}", re.compile(pattern).fullmatch
    matches = (match(file[len(start) :]) for file in files if file.startswith(start))
    return {path_match[1]: path_match for path_match in matches if path_match}.values()
