"""The variable changes of activation, which exclude external compilers, headers and libraries."""

import os
from collections.abc import Iterator
from pathlib import Path

from provision.compat import properties
from provision.environment.model import Environment
from provision.standalone.activate import PREFIX_VARIABLE
from provision.utils.architectures import format_sm_number
from provision.utils.errors import InputError
from provision.utils.platforms import PLATFORMS
from provision.utils.versions import is_version_in_range

ActivationRow = tuple[str, str, str]  # set, unset, prepend or filter; the variable; its value

_UNSET_VARIABLES = """
    CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH OBJC_INCLUDE_PATH LIBRARY_PATH LD_RUN_PATH COMPILER_PATH GCC_EXEC_PREFIX
    CFLAGS CXXFLAGS CPPFLAGS LDFLAGS LDSHARED LDCXXSHARED CPP AR AS LD NM RANLIB STRIP CONDA_BUILD_SYSROOT
    CL _CL_ LINK _LINK_ CMAKE_ARGS CMAKE_INCLUDE_PATH CMAKE_LIBRARY_PATH
    NVCC NVCC_FLAGS NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS NVCC_CCBIN PYTORCH_NVCC CUDAFLAGS CUDAHOSTCXX
    CUDA_ROOT CUDA_BIN_PATH CUDA_INC_PATH CUDA_LIB_PATH CUDA_NVCC_EXECUTABLE CUDA_TOOLKIT_ROOT_DIR CUDA_TOOLKIT_ROOT
    CUB_HOME CUDNN_HOME CUDNN_PATH CUDNN_ROOT NCCL_ROOT
    PYTHONHOME VIRTUAL_ENV PIP_TARGET PIP_PREFIX PIP_USER _PYTHON_SYSCONFIGDATA_NAME _CONDA_PYTHON_SYSCONFIGDATA_NAME
"""


def build_activation(environment: Environment) -> list[ActivationRow]:
    prefix, home, stack = environment.prefix, environment.cuda_home, environment.stack
    library = prefix / "Library" if environment.on_windows else prefix
    torch = [environment.site_packages / "torch/share/cmake"] if stack.torch else []
    values = {
        PREFIX_VARIABLE: prefix,
        "CONDA_PREFIX": prefix,  # builds look for CUB there, and uv installs there
        "PYTHONNOUSERSITE": "1",
        **dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT"), home),
        "CMAKE_PREFIX_PATH": _join_paths(home, library, *torch),
        "TORCH_CUDA_ARCH_LIST": ";".join(
            name + "+PTX" * (name in environment.ptx) for name in environment.architectures
        ),
        "CUDAARCHS": ";".join(map(format_sm_number, environment.architectures)),
        **dict(_get_windows_variables(environment) if environment.on_windows else _get_linux_variables(environment)),
        **{
            name: value
            for workaround in properties.get_workarounds(stack)
            for name, value in workaround.variables.items()
        },
    }
    if flags := properties.get_cuda_flags(stack):
        values["CUDAFLAGS"] = " ".join(flags)
    if reserved := sorted(dict(environment.variables).keys() & {*values, "PATH", "LD_LIBRARY_PATH"}):
        hint = "remove it; to set it for one build, use `env` of that extension"
        raise InputError(f"`[env]` sets `{reserved[0]}`, which belongs to the environment's activation", hint)
    values |= dict(environment.variables)
    programs = [prefix, library / "bin", prefix / "Scripts"] if environment.on_windows else [prefix / "bin"]
    path = _join_paths(home / "bin", *programs, *filter(None, [values.pop("PATH", None)]))
    return [
        *(("unset", name, "") for name in _UNSET_VARIABLES.split() if name not in values),
        *(("set", name, str(value)) for name, value in values.items()),
        ("prepend", "PATH", path),
        *([] if environment.on_windows else [("filter", "LD_LIBRARY_PATH", "")]),
    ]


def _get_linux_variables(environment: Environment) -> Iterator[tuple[str, str | Path]]:
    prefix, home, stack = environment.prefix, environment.cuda_home, environment.stack
    assert stack.compiler
    c, cxx = environment.get_gcc_tool("gcc"), environment.get_gcc_tool("g++")
    if stack.compiler.family == "clang":
        c, cxx = prefix / "bin/clang", prefix / "bin/clang++"
        yield "NVCC_CCBIN", cxx
    yield from {"CC": c, "CXX": cxx}.items()
    if stack.cuda_compiler:
        yield "CUDACXX", prefix / "bin/clang++"
    else:
        yield from {"CUDACXX": home / "bin/nvcc", "CUDAHOSTCXX": cxx}.items()
    # Last in the search order, for the recipe's own conda packages.
    yield from dict.fromkeys(("C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"), prefix / "include").items()
    yield "LIBRARY_PATH", _join_paths(home / "lib64", home / "lib64/stubs", prefix / "lib")
    # Programs find the libraries by these, with no `LD_LIBRARY_PATH` to disturb the system's own.
    # conda's linker reads `-rpath` as inside its sysroot, and so needs `-rpath-link` for the libraries' own needs.
    directories = [home / "lib64", prefix / "lib"]
    linker_flags = [f"{option}={directory}" for option in ("-rpath", "-rpath-link") for directory in directories]
    linking = ",".join(linker_flags)
    if stack.torch:  # CMake removes its own run paths when it installs a program
        linker_flags.append(f"-rpath={environment.site_packages}/torch/lib")
    if is_version_in_range(stack.python or "3", "<3.10"):  # overrides `--sysroot=/` in these Pythons' LDSHARED
        linker_flags.append(f"--sysroot={prefix / PLATFORMS[environment.platform].gcc_triplet / 'sysroot'}")
    # Makefiles and Meson pass LDFLAGS to nvcc too, which rejects `-Wl,`.
    yield "LDFLAGS", " ".join(f"-Xlinker {flag}" for flag in linker_flags)
    yield "NVCC_APPEND_FLAGS", f"-Xlinker={linking}"


def _get_windows_variables(environment: Environment) -> Iterator[tuple[str, str | Path]]:
    from provision.environment.windows import get_msvc_variables

    yield from get_msvc_variables(environment.stack).items()
    clang, nvcc = environment.prefix / "Library/bin/clang++.exe", environment.cuda_home / "bin/nvcc.exe"
    yield "CUDACXX", clang if environment.stack.cuda_compiler else nvcc


def _join_paths(*directories: str | Path) -> str:
    return os.pathsep.join(map(str, directories))
