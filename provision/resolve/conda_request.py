"""The conda packages to ask for, given a stack."""

import re
from collections.abc import Iterable, Iterator

from provision.compat import properties, rules
from provision.compat.packages import get_packaging_scheme, load_package_rules
from provision.compat.stack import Stack
from provision.conda.solve import CondaRequest, CondaSolver
from provision.recipe.model import PlatformSpec
from provision.utils.errors import RefusedError
from provision.utils.versions import get_major_version, get_release_series, is_range, is_version_in_range, parse_version

CONDA_FORGE = "conda-forge"


def make_conda_request(
    stack: Stack, platform_spec: PlatformSpec, libraries: Iterable[str], extra: Iterable[str] = ()
) -> CondaRequest:
    """`libraries` are those that the wheels do not bring."""
    assert stack.platform and stack.cuda and stack.cuda_channel
    toolkit, era, release = rules.find_toolkit(stack.cuda), get_packaging_scheme(stack), get_release_series(stack.cuda)
    assert toolkit
    channel = stack.cuda_channel
    if era.label:
        channel = era.label.format(
            release=stack.cuda if stack.cuda != release else max(toolkit.updates, key=parse_version)
        )

    def add_component(name: str) -> str:
        pinned = (toolkit.cccl or release) if "cccl" in name else release
        return f"{channel}::{name.format(subdir=stack.platform)}" + ("" if era.label else f" {pinned}.*")

    exact_nvcc = None if era.label else toolkit.updates.get(stack.cuda)
    specs = [
        f"{channel}::{era.nvcc} =={exact_nvcc}" if exact_nvcc else add_component(era.nvcc),
        *map(add_component, era.required),
    ]
    optional = list(map(add_component, era.optional))
    for name in libraries:
        library = load_package_rules().library[name]
        if not library.when.matches_stack(stack):
            message = f"{name} does not exist for CUDA {stack.cuda} on {stack.platform}"
            raise RefusedError(message, "remove it from `cuda-libraries`, or move it to `[linux.stack]`")
        specs.append(f"{channel if library.in_toolkit else CONDA_FORGE}::{library.conda}")
        if library.dev:  # the oldest labels keep the headers in the run-time package
            (optional if era.label else specs).append(f"{channel}::{library.dev}")
    named = [spec.partition("::")[0] for spec in platform_spec.conda if "::" in spec]
    release_pin = [f"cuda-version {release}.*"]
    return CondaRequest(
        platform=stack.platform,
        channels=tuple(dict.fromkeys([channel, CONDA_FORGE, *platform_spec.channels, *named])),
        specs=(
            *(
                f"{CONDA_FORGE}::{spec}"
                for spec in (f"python {stack.python}.* *_cp*", *_get_compiler_specs(stack, platform_spec, toolkit))
            ),
            *([] if era.label else release_pin),
            *specs,
            *_get_header_dependencies(stack),
            *platform_spec.conda,
            *extra,
        ),
        optional=tuple(optional),
        constraints=(
            *release_pin,
            *([f"cccl {toolkit.cub}.*"] if toolkit.cub else []),
            *_get_abi_constraints(stack),
            *properties.get_package_bounds(stack),
            *_get_patch_level_bounds(stack, platform_spec),
        ),
        glibc=stack.sysroot,
        cuda=release,
    )


def find_nvcc_pin(stack: Stack, platform_spec: PlatformSpec, solver: CondaSolver) -> list[str]:
    """The pin for an update release that the rule data lacks, from the channel's own metapackage."""
    assert stack.cuda
    toolkit, era = rules.find_toolkit(stack.cuda), get_packaging_scheme(stack)
    if era.label or stack.cuda == get_release_series(stack.cuda) or (toolkit and stack.cuda in toolkit.updates):
        return []
    metapackage = f"{stack.cuda_channel}::cuda-compiler =={stack.cuda}"
    for spec in (
        spec
        for package in solver.find_packages(metapackage, make_conda_request(stack, platform_spec, ()))
        for spec in package.depends
    ):
        if pin := re.fullmatch(r"cuda-nvcc ([0-9.]+[0-9])(\.\*)?( .*)?", spec):
            return [f"{era.nvcc} =={pin[1]}"]
    raise _make_unavailable_error(stack, f'set `cuda = "{get_release_series(stack.cuda)}"`')


def check_cuda_available(stack: Stack, request: CondaRequest, solver: CondaSolver) -> None:
    """A mirror may have only some releases, which the solver's error message does not make clear."""
    nvccs = {
        package.version
        for package in solver.find_packages(f"{request.channels[0]}::{get_packaging_scheme(stack).nvcc}", request)
    }
    releases = sorted(set(map(get_release_series, nvccs)), key=parse_version)
    toolkit = rules.find_toolkit(request.cuda)
    exact = toolkit and toolkit.updates.get(stack.cuda or "")
    if not (exact in nvccs if exact else request.cuda in releases):
        others = ", ".join(releases)
        raise _make_unavailable_error(
            stack, f"set `cuda` to one that it has: {others}" if others else "use a complete mirror"
        )


def _make_unavailable_error(stack: Stack, hint: str) -> RefusedError:
    return RefusedError(f"{stack.cuda_channel} has no CUDA {stack.cuda} for {stack.platform}", hint)


def get_gcc_package_name(platform: str) -> str:
    return f"gxx_impl_{platform}"


def _get_patch_level_bounds(stack: Stack, platform_spec: PlatformSpec) -> Iterator[str]:
    """Stack selection picks a series. The patch-level part of a range such as `>=3.11,<3.11.5` goes to the solver."""
    ranges = [("python", platform_spec.stack.python, 1)]
    for compiler in filter(None, (platform_spec.stack.compiler, platform_spec.stack.cuda_compiler)):
        if name := {"gcc": get_gcc_package_name(stack.platform or ""), "clang": "clangxx"}.get(compiler.family):
            ranges.append((name, compiler.version, 0))
    for name, constraint, dots in ranges:
        clauses = constraint.split(",") if constraint and is_range(constraint) else []
        yield from (f"{name} {clause}" for clause in clauses if clause.removesuffix(".*").count(".") > dots)


def _get_header_dependencies(stack: Stack) -> list[str]:
    """`Python.h` of 3.7 includes `crypt.h`, which conda-forge's sysroot does not contain."""
    needs_crypt = stack.platform != "win-64" and is_version_in_range(stack.python or "0", "<3.8")
    return [f"{CONDA_FORGE}::libxcrypt"] if needs_crypt else []


def _get_abi_constraints(stack: Stack) -> list[str]:
    """Wheels are picked for CPython with the GIL."""
    release = parse_version(stack.python or "0").release[:2]
    return [f"python_abi {release[0]}.{release[1]}.* *_cp{release[0]}{release[1]}"] if release >= (3, 13) else []


def _get_compiler_specs(stack: Stack, platform_spec: PlatformSpec, toolkit: rules.Toolkit) -> list[str]:
    assert stack.compiler and stack.platform
    clang = next(
        (compiler for compiler in (stack.cuda_compiler, stack.compiler) if compiler and compiler.family == "clang"),
        None,
    )
    specs = [f"clangxx {clang.version}.*"] if clang else []
    if stack.os == "windows":  # provision does not install MSVC
        return specs
    if stack.compiler.family == "clang":  # for its C++ library
        limits = (case.value for case in rules.load_compilers().clang_libstdcxx if case.when.matches_stack(stack))
        channel_limit = toolkit.channels[stack.cuda_channel or CONDA_FORGE]
        gcc = f"<{min(channel_limit, get_major_version(stack.compiler.version), *limits) + 1}"
    elif platform_spec.stack.compiler and platform_spec.stack.compiler.version != "*":
        gcc = f"{stack.compiler.version}.*"
    else:  # a channel may cap gcc lower than the rule data knows
        gcc = f"<{get_major_version(stack.compiler.version) + 1}"
    return [*specs, f"{get_gcc_package_name(stack.platform)} {gcc}", f"sysroot_{stack.platform} {stack.sysroot}.*"]
