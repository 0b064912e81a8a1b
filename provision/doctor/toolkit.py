"""Checks of the toolkit and the host compiler that a build would use."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from provision.compat.stack import Compiler, Stack
from provision.doctor.driver import Driver
from provision.doctor.results import (
    CREATE_HINT,
    find_conflicts,
    format_exit_status,
    format_export_command,
    make_compatibility_check,
    make_failed_check,
    make_passed_check,
    make_skipped_check,
)
from provision.doctor.tools import SelectionSource, Tools
from provision.explain import get_generic_fix
from provision.explain.log_stack import format_driver_api_version
from provision.host.compilers import InstalledCompiler
from provision.host.machine import Machine
from provision.host.msvc import find_installed_toolsets
from provision.host.toolkits import HOME_VARIABLES, NVCC, InstalledToolkit
from provision.utils.checks import Check
from provision.utils.errors import RefusedError
from provision.utils.process import ProcessResult
from provision.utils.versions import get_major_version, get_release_series, parse_version


def add_compiler(stack: Stack, compiler: InstalledCompiler | None) -> Stack:
    if not compiler:
        return stack
    return replace(stack, compiler=Compiler(family=compiler.family, version=compiler.version), sysroot=compiler.sysroot)


def check_toolkit(tools: Tools) -> Check:
    toolkit = tools.toolkit
    for choice in tools.nvcc_choices:
        if isinstance(run := tools.toolkits[choice.path], ProcessResult):
            working = tools.working_toolkits
            fix = (
                f"use another: {format_toolkit_command(working[0])}"
                if working
                else f"reinstall that toolkit; {CREATE_HINT}"
            )
            return make_failed_check("toolkit", f"{choice.path} (by {choice.reason}) {format_exit_status(run)}", fix)
    others = [
        f"also {other_toolkit}"
        for other_toolkit in tools.working_toolkits
        if not toolkit or other_toolkit.home != toolkit.home
    ]
    others += _list_broken_tools(tools.toolkits)
    if not toolkit:
        return make_skipped_check(
            "toolkit", "\n".join(["no nvcc was found", *others]), "to compile, `provision create` brings one"
        )
    return make_passed_check("toolkit", "\n".join([f"{toolkit} ({tools.nvcc_choices[0].reason})", *others]))


def check_cuda_home(tools: Tools, has_torch: bool, environ: Mapping[str, str]) -> Check:
    toolkit = tools.toolkit or next(iter(tools.working_toolkits), None)
    for name in HOME_VARIABLES:
        if (value := environ.get(name)) and not os.path.isfile(Path(value, "bin", NVCC)):
            fix = (
                format_export_command(**{name: toolkit.home})
                if toolkit
                else f"{format_export_command(**{name: ''})}; {CREATE_HINT}"
            )
            return make_failed_check("CUDA_HOME", f"`{name}={value}` {_describe_invalid_home(value)}", fix)
    selected = {selection.reason: tools.toolkits[selection.path] for selection in tools.nvcc_choices}
    working = {reason: candidate for reason, candidate in selected.items() if not isinstance(candidate, ProcessResult)}
    if not toolkit or not working:
        return make_skipped_check("CUDA_HOME", "there is no working toolkit to point it at")
    if len({get_release_series(candidate.version) for candidate in working.values()}) > 1:
        lines = (f"{reason}: {candidate}" for reason, candidate in working.items())
        stale = {name: "" for name in ("CUDA_PATH", "CUDACXX") if name in environ}
        fix = format_toolkit_command(toolkit, **stale)
        return make_failed_check(
            "CUDA_HOME", "\n".join(["torch, CMake and make would use different toolkits", *lines]), fix
        )
    # torch uses the parent of nvcc's directory as the toolkit, without resolving links.
    first = tools.nvcc_choices[0]
    home = first.path.parent.parent
    if first.source is SelectionSource.NONE:
        return make_passed_check(
            "CUDA_HOME",
            "unset, and no nvcc is on `PATH`: builds will not find the toolkit",
            format_toolkit_command(toolkit),
        )
    if os.path.isfile(home / "include/cuda_runtime.h"):
        return make_passed_check("CUDA_HOME", f"torch builds with {home} ({first.reason})")
    detail = f"torch would build with {home} ({first.reason}), which has no `include/cuda_runtime.h`"
    if os.path.isfile(toolkit.home / "include/cuda_runtime.h"):
        compatibility = (
            make_passed_check if first.source is SelectionSource.PATH and not has_torch else make_failed_check
        )
        return compatibility("CUDA_HOME", detail, format_export_command(CUDA_HOME=toolkit.home))
    headers = next((directory for directory in toolkit.includes if os.path.isfile(directory / "cuda_runtime.h")), None)
    return make_passed_check("CUDA_HOME", detail, f"for `.cpp` files, add {headers} to `CPATH`" if headers else None)


def check_host_compiler(tools: Tools, stack: Stack) -> Check:
    """`stack` holds the platform and the toolkit."""
    others = [
        f"also {compiler}" for compiler in tools.working_compilers if not _is_same_compiler(compiler, tools.compiler)
    ]
    compatible = next(
        (compiler for compiler in tools.working_compilers if not find_conflicts(add_compiler(stack, compiler))), None
    )
    fix = f"use {compatible}: {_format_compiler_command(compatible)}" if compatible else _suggest_toolset(stack)
    for choice in tools.compiler_choices:
        if isinstance(compiler := tools.compilers[choice.path], ProcessResult):
            detail = f"{choice.path} (by {choice.reason}) {format_exit_status(compiler)}"
            return make_failed_check("host compiler", detail, fix or get_generic_fix("host-compiler-not-found"))
        if conflicts := find_conflicts(add_compiler(stack, compiler)):
            return make_compatibility_check(
                "host compiler", "\n".join([f"{compiler} ({choice.reason})", *others]), conflicts, fix
            )
    if not tools.compiler:
        return make_skipped_check(
            "host compiler",
            "\n".join(["none is on `PATH`", *others]),
            fix or get_generic_fix("host-compiler-not-found"),
        )
    lines = [f"{tools.compiler} ({tools.compiler_choices[0].reason})", *others, *_list_broken_tools(tools.compilers)]
    return make_passed_check("host compiler", "\n".join(lines))


def check_driver_support(name: str, cuda: str, machine: Machine, driver: Driver) -> Check:
    """Uses the driver's API version, since a forward-compatibility library raises the kernel driver's limit."""
    if not driver.api and not machine.driver:
        return make_skipped_check(name, "there is no driver to compare with")
    conflicts = find_conflicts(Stack(platform=machine.platform, cuda=cuda, driver=machine.driver))
    if not driver.api:
        return make_compatibility_check(name, f"CUDA {get_release_series(cuda)} on driver {machine.driver}", conflicts)
    newest = format_driver_api_version(driver.api)
    detail = f"CUDA {get_release_series(cuda)} on a driver for CUDA {newest}"
    if get_major_version(newest) < get_major_version(cuda):
        too_old = make_failed_check(name, f"the driver is too old: {detail}", get_generic_fix("driver-too-old"))
        return make_compatibility_check(name, detail, conflicts) if conflicts else too_old
    if parse_version(newest) < parse_version(get_release_series(cuda)):
        detail += ": machine code runs, but the driver cannot compile this release's PTX"
    return make_passed_check(name, detail)


def check_gpu_support(tools: Tools, stack: Stack, gpus: Sequence[str]) -> Check:
    if not gpus:
        return make_skipped_check("toolkit and GPU", "no GPU is known", "name one with `--gpu`")
    stack = Stack(cuda=stack.cuda, gpus=tuple(gpus))
    detail = f"nvcc {stack.cuda} for {', '.join(gpus)}"
    return make_compatibility_check("toolkit and GPU", detail, find_conflicts(stack), suggest_toolkit(tools, stack))


def suggest_toolkit(tools: Tools, stack: Stack) -> str | None:
    """How to switch to a toolkit of this machine that suits the rest of `stack`, if there is one."""
    compatible = (
        toolkit for toolkit in tools.working_toolkits if not find_conflicts(replace(stack, cuda=toolkit.version))
    )
    return next((f"use {candidate}: {format_toolkit_command(candidate)}" for candidate in compatible), None)


def format_toolkit_command(toolkit: InstalledToolkit, **extra_text: str) -> str:
    variables = format_export_command(CUDA_HOME=toolkit.home, **extra_text).strip("`")
    if os.name == "nt":
        return f'`{variables} && set "PATH={toolkit.home / "bin"};%PATH%"`'
    return f'`{variables}; export PATH={shlex.quote(str(toolkit.home / "bin"))}:"$PATH"`'


def _describe_invalid_home(value: str) -> str:
    if os.pathsep in value:
        return "is a list; it must be one directory"
    if not os.path.exists(value):
        return "does not exist"
    if os.path.isfile(value) or os.path.isfile(Path(value, NVCC)):
        return "must be the directory above `bin`"
    return f"has no `bin/{NVCC}`"


def _list_broken_tools(query_results: Mapping[Path, object]) -> Iterator[str]:
    return (
        f"{path}, unused, {format_exit_status(run)}"
        for path, run in query_results.items()
        if isinstance(run, ProcessResult)
    )


def _is_same_compiler(first: InstalledCompiler, second: InstalledCompiler | None) -> bool:
    return second is not None and first.installation == second.installation


def _format_compiler_command(compiler: InstalledCompiler) -> str:
    c = compiler.path.with_name(compiler.path.name.replace("clang++", "clang").replace("g++", "gcc"))
    cxx = compiler.path
    return format_export_command(CC=c if c.exists() else cxx, CXX=cxx, CUDAHOSTCXX=cxx, NVCC_CCBIN=cxx)


def _suggest_toolset(stack: Stack) -> str | None:
    """MSVC is on `PATH` only once its environment has been entered."""
    with suppress(RefusedError):
        for toolset in find_installed_toolsets():
            if not find_conflicts(replace(stack, compiler=Compiler(family="msvc", version=toolset.compiler))):
                script = toolset.installation / "VC/Auxiliary/Build/vcvars64.bat"
                return f'use MSVC {toolset.compiler}: `call "{script}" -vcvars_ver={toolset.version}`'
    return None
