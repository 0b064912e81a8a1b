"""Compiler version limits of nvcc, of MSVC's standard library, and of clang's CUDA support."""

from collections.abc import Iterator

from provision.compat import rules
from provision.compat.stack import Compiler, Conflict, Stack
from provision.utils.versions import get_major_version, get_release_series, is_version_in_range, parse_version


def check_host_compiler(stack: Stack) -> Iterator[Conflict | str]:
    compiler = stack.compiler
    if not compiler:
        return
    if stack.os and (compiler.family == "msvc") != (stack.os == "windows"):
        yield Conflict(
            kind="host-compiler-unsupported",
            message=f"CUDA on {stack.platform} cannot use {compiler.family} as its host compiler",
            fix="use msvc" if stack.os == "windows" else "use gcc or clang",
            source="NVIDIA's installation guides",
        )
        return
    if not stack.cuda or not (toolkit := rules.find_toolkit(stack.cuda)):
        return
    # torch builds extensions with nvcc, whatever compiles the rest.
    uses_nvcc = not stack.cuda_compiler or stack.torch
    gate = list(_check_nvcc_limits(compiler, stack.cuda, toolkit)) if uses_nvcc else []
    if not uses_nvcc and compiler.family == "msvc" and any(_check_nvcc_limits(compiler, stack.cuda, toolkit)):
        yield f"nvcc {stack.cuda} refuses {_format_compiler(compiler)}, so only clang can compile CUDA here"
    if gate and get_release_series(stack.cuda) not in rules.load_toolkits():
        yield f"{compiler} is not known to work with CUDA {stack.cuda}"
        return
    yield from gate
    cap = toolkit.channels.get(stack.cuda_channel or "")
    if not gate and cap and compiler.family == "gcc" and get_major_version(compiler.version) > cap:
        yield Conflict(
            kind="gcc-too-new",
            message=f"CUDA {stack.cuda} from {stack.cuda_channel} cannot use {compiler}: "
            f"its packages allow up to gcc {cap}",
            fix=f"use gcc {cap}",
            source=f"the constraints of cuda-nvcc-tools on {stack.cuda_channel}",
        )
    stl = rules.find_stl(compiler.version) if compiler.family == "msvc" else None
    if uses_nvcc and stl and stl.cuda and not is_version_in_range(stack.cuda, f">={stl.cuda}"):
        yield Conflict(
            kind="msvc-stl-version-check",
            message=f"CUDA {stack.cuda} cannot use {_format_compiler(compiler)}: "
            f"its standard library needs CUDA {stl.cuda} or later",
            fix=f"use CUDA {stl.cuda} or later, or an older toolset",
            source=rules.load_compilers().stl_source,
        )


def check_cuda_clang(stack: Stack) -> Iterator[Conflict | str]:
    clang, host = stack.cuda_compiler, stack.compiler
    if not clang:
        return
    newest = rules.load_compilers().clang_cuda.get(get_release_series(clang.version, 1))
    if stack.cuda and newest and parse_version(get_release_series(stack.cuda)) > parse_version(newest):
        yield f"{clang} is known to compile against CUDA up to {newest}, not {stack.cuda}"
    if host and host.family == "clang" and get_major_version(host.version) != get_major_version(clang.version):
        yield Conflict(
            kind="host-compiler-unsupported",
            message=f"one environment cannot hold both {host} and {clang}",
            fix="use one version for both",
            source="conda-forge's clangxx package",
        )
    stl = rules.find_stl(host.version) if host and host.family == "msvc" else None
    if host and stl and get_major_version(clang.version) < stl.clang:
        yield Conflict(
            kind="clang-too-old",
            message=(
                f"the standard library of {_format_compiler(host)} "
                f"needs clang {stl.clang} or later, not {clang.version}"
            ),
            fix=f"use clang {stl.clang} or later, or an older toolset",
            source=rules.load_compilers().stl_source,
        )


def get_toolset_version(msvc: str) -> str:
    """`cl` 19.39 comes in toolset 14.39."""
    return f"14.{parse_version(msvc).minor:02}"


def _check_nvcc_limits(compiler: Compiler, cuda: str, toolkit: rules.Toolkit) -> Iterator[Conflict]:
    windows = {"gcc": toolkit.gcc, "clang": (7, toolkit.clang), "msvc": toolkit.msvc}
    oldest, newest = map(str, windows[compiler.family])
    compiler_version = parse_version(get_release_series(compiler.version, 2 if compiler.family == "msvc" else 1))
    if parse_version(oldest) <= compiler_version <= parse_version(newest):
        return
    too_new = compiler_version > parse_version(newest)
    limit = newest if too_new else oldest
    if compiler.family == "msvc":
        # The upper limit, such as 19.49, need not be a released toolset, and the standard library has its own limit.
        toolsets = [
            name for name in rules.load_parts()["msvc"].versions if parse_version(name) <= parse_version(newest)
        ]
        usable = [
            name
            for name in toolsets
            if (stl := rules.find_stl(name)) and is_version_in_range(cuda, f">={stl.cuda or 0}")
        ]
        fix = f"use toolset {get_toolset_version(usable[-1])}"
    else:
        fix = f"use {compiler.family} {limit}"
    yield Conflict(
        kind=f"{compiler.family}-too-{'new' if too_new else 'old'}",
        message=f"CUDA {cuda} cannot use {_format_compiler(compiler)}: "
        f"nvcc accepts {'up to' if too_new else 'none before'} {limit}",
        fix=fix,
        source=toolkit.source,
    )


def _format_compiler(compiler: Compiler) -> str:
    return f"MSVC {compiler.version}" if compiler.family == "msvc" else str(compiler)
