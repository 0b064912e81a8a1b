"""Whether nvcc, ptxas and every CUDA header that a build can see come from one release."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from provision.doctor.results import (
    CREATE_HINT,
    format_exit_status,
    format_export_command,
    format_path_removal,
    make_failed_check,
    make_passed_check,
    make_skipped_check,
)
from provision.explain import get_generic_fix
from provision.host.compilers import split_search_path
from provision.host.toolkits import InstalledToolkit, parse_flag_directories, query_tool_version
from provision.utils.checks import Check
from provision.utils.process import ProcessResult
from provision.utils.versions import get_release_series, parse_version

CHECK_NAME = "toolkit parts"
_PATH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "INCLUDE", "CUDA_INC_PATH", "CUB_HOME")
_FLAG_VARIABLES = (
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_FLAGS"),
    *("CUDAFLAGS", "CPPFLAGS", "CFLAGS", "CXXFLAGS"),
)
_RUNTIME_HEADERS = {"cuda_runtime_api.h": "CUDART_VERSION", "cuda.h": "CUDA_VERSION"}
_CCCL_HEADERS = {"cub/version.cuh": "CUB_VERSION", "thrust/version.h": "THRUST_VERSION"}
_HEADER_LIMIT = 1 << 16  # each defines its version near the top


def get_include_directories(toolkit: InstalledToolkit) -> tuple[Path, ...]:
    """The toolkit's include directories. Debian's toolkit has none: its headers are in the system directories."""
    return toolkit.includes or (Path("/usr/include"),)


def check_components(
    toolkit: InstalledToolkit, prefixes: list[Path], environ: Mapping[str, str], timeout: float
) -> Check:
    """`prefixes` are the conda environments whose headers builds add by themselves."""
    if not toolkit.described:
        return make_skipped_check(
            CHECK_NAME, "nvcc does not say where its parts are until it has a working host compiler"
        )
    release, toolkit_series = get_release_series(toolkit.version), get_include_directories(toolkit)
    ptxas = query_tool_version(toolkit.ptxas, environ, timeout) if toolkit.ptxas else None
    reinstall = f"reinstall the toolkit at {toolkit.home}; {CREATE_HINT}"
    if not isinstance(ptxas, str):
        exit_description = (
            f"{toolkit.ptxas} {format_exit_status(ptxas)}" if isinstance(ptxas, ProcessResult) else "it has no ptxas"
        )
        return make_failed_check(CHECK_NAME, f"{toolkit}: {exit_description}", reinstall)
    problems = {}
    if get_release_series(ptxas) != release:
        problems[f"ptxas {ptxas} at {toolkit.ptxas}"] = reinstall
    directories = {
        **dict.fromkeys(toolkit_series, reinstall),
        **dict(_list_external_directories(toolkit_series, prefixes, environ)),
    }
    cccl = next(
        (
            header_version
            for directory in toolkit_series
            for _, header_version in _read_header_versions(directory, _CCCL_HEADERS)
        ),
        None,
    )
    for directory, fix in directories.items():
        for header, header_version in _read_header_versions(directory, _RUNTIME_HEADERS):
            if header_version != release:
                problems[f"headers of CUDA {header_version} at {header}"] = fix
                break
        beside = dict(_read_header_versions(directory, _CCCL_HEADERS))
        for header, header_version in beside.items():
            # A later CCCL is allowed if it is complete: Thrust rejects any other CUB version.
            if (
                cccl
                and header_version != cccl
                and (len(set(beside.values())) > 1 or len(beside) < 2 or _is_older(header_version, cccl))
            ):
                problems[f"{header.parent.name} {header_version} at {header}, where the toolkit has {cccl}"] = fix
    if problems:
        detail = "\n".join([f"nvcc {toolkit.version} is mixed with parts of another release", *problems])
        return make_failed_check(CHECK_NAME, detail, "; ".join(dict.fromkeys(problems.values())))
    if not any(os.path.isfile(directory / "cuda_runtime_api.h") for directory in directories):
        detail = f"{toolkit} has no `cuda_runtime_api.h` in {', '.join(map(str, toolkit_series))}"
        return make_failed_check(CHECK_NAME, detail, get_generic_fix("missing-dev-headers"))
    return make_passed_check(
        CHECK_NAME, f"nvcc, ptxas and headers are of CUDA {release}" + (f", with CUB {cccl}" if cccl else "")
    )


def _list_external_directories(
    toolkit_directories: tuple[Path, ...], prefixes: list[Path], environ: Mapping[str, str]
) -> Iterator[tuple[Path, str]]:
    """Each directory is paired with the fix to suggest if it contains another release."""
    real_toolkit_directories = set(map(os.path.realpath, toolkit_directories))
    for directory, fix in _list_configured_directories(prefixes, environ):
        if os.path.realpath(directory) not in real_toolkit_directories:
            yield directory, fix


def _list_configured_directories(prefixes: list[Path], environ: Mapping[str, str]) -> Iterator[tuple[Path, str]]:
    for prefix in prefixes:
        fix = f"remove the `cuda-*` packages that `conda list -p {prefix}` shows, or match them to nvcc; {CREATE_HINT}"
        yield from ((prefix / name, fix) for name in ("include", "Library/include"))
    for name in _FLAG_VARIABLES:
        for directory in parse_flag_directories(environ.get(name, ""), "-I", "-isystem"):
            yield directory, f"take {directory} out of `{name}`, or {format_export_command(**{name: ''})}"
    for name in _PATH_VARIABLES:
        yield from (
            (directory, format_path_removal(name, environ[name], [directory]))
            for directory in split_search_path(environ, name)
        )


def _read_header_versions(directory: Path, headers: Mapping[str, str]) -> Iterator[tuple[Path, str]]:
    for name, macro in headers.items():
        with suppress(OSError), (directory / name).open("rb") as file:
            if match := re.search(rf"#\s*define\s+{macro}\s+(\d+)".encode(), file.read(_HEADER_LIMIT)):
                number = int(match[1])
                if headers is _CCCL_HEADERS:
                    yield directory / name, f"{number // 100000}.{number // 100 % 1000}.{number % 100}"
                else:
                    yield directory / name, f"{number // 1000}.{number % 1000 // 10}"


def _is_older(first_version: str, second_version: str) -> bool:
    return parse_version(first_version) < parse_version(second_version)
