"""The compatibility check: a pure function of a stack."""

from collections.abc import Iterator
from functools import cache, lru_cache

from provision.compat import properties, rules
from provision.compat.binary_packages import check_binary_packages
from provision.compat.compiler_limits import check_cuda_clang, check_host_compiler
from provision.compat.conditions import Condition, parse_requirement_bounds
from provision.compat.stack import CompatibilityResult, Compiler, Conflict, Stack
from provision.utils.architectures import can_run_on
from provision.utils.versions import (
    get_major_version,
    get_release_series,
    is_version_in_range,
    matches_constraint,
    parse_version,
)

# A Conflict rejects the stack; a string describes an unverified combination.
Findings = Iterator[Conflict | str]
_GPU_PARTS = ("platform", "cuda", "cuda_compiler", "torch", "torch_variant", "gpus")


@lru_cache(maxsize=8192)
def check_compatibility(stack: Stack) -> CompatibilityResult:
    """Apply every rule to the known parts of `stack`. Adding a part never removes a conflict."""
    named, stack = stack.cuda, properties.normalize_cuda_release(stack)
    checks = (
        _check_toolkit,
        _check_torch,
        _check_driver,
        _check_gpus,
        check_host_compiler,
        check_cuda_clang,
        _check_availability,
        _check_packages,
        check_binary_packages,
        _check_known_failures,
    )
    findings = [finding for check in checks for finding in check(stack)]
    if stack.cuda_channel and named and named.count(".") > 1 and stack.cuda == get_release_series(named):
        findings.append(f"CUDA {named} is not an update that is known to work")
    return CompatibilityResult(
        conflicts=tuple(finding for finding in findings if isinstance(finding, Conflict)),
        unverified=tuple(finding for finding in findings if isinstance(finding, str)),
    )


def _check_toolkit(stack: Stack) -> Findings:
    if not stack.cuda:
        return
    toolkit = rules.find_toolkit(stack.cuda)
    if not toolkit:
        yield _make_release_conflict("CUDA", stack.cuda, list(rules.load_toolkits()), "NVIDIA's release notes")
        return
    if not toolkit.verified or get_release_series(stack.cuda) not in rules.load_toolkits():
        yield f"CUDA {stack.cuda} is newer than any that is known to work"
    if stack.cuda_channel and stack.cuda_channel not in toolkit.channels:
        others = " or ".join(toolkit.channels)
        oldest = next(name for name, other in rules.load_toolkits().items() if other.channels)
        yield Conflict(
            kind="toolkit-unavailable",
            message=f"{stack.cuda_channel if others else 'no conda channel'} "
            f"{'does not carry' if others else 'carries'} the compiler of CUDA {stack.cuda}",
            fix=f"use the {others} channel" if others else f"use CUDA {oldest} or later",
            source="the package lists of the nvidia channel and conda-forge",
        )
    if stack.glibc and not is_version_in_range(stack.glibc, f">={toolkit.glibc}"):
        yield _make_glibc_conflict(f"CUDA {stack.cuda}", toolkit.glibc, stack, toolkit.source)


def _check_torch(stack: Stack) -> Findings:
    if stack.torch_variant == "cpu":
        yield Conflict(
            kind="cpu-only-torch",
            message="a `+cpu` torch can neither build nor load CUDA extensions",
            fix="install a CUDA build of torch",
            source="torch/utils/cpp_extension.py",
        )
    if stack.cuda and stack.torch_cuda and get_major_version(stack.cuda) != get_major_version(stack.torch_cuda):
        yield Conflict(
            kind="nvcc-torch-mismatch",
            message=f"{_format_torch(stack)} was built with CUDA {stack.torch_cuda}, and refuses nvcc {stack.cuda}",
            fix=f"use CUDA {stack.torch_cuda}, or a torch that was built with CUDA {get_major_version(stack.cuda)}",
            source="torch/utils/cpp_extension.py",
        )
    if not stack.torch:
        return
    known = rules.find_torch_series(stack.torch)
    if not known:
        yield _make_release_conflict("torch", stack.torch, list(rules.load_torch_series()), "the PyTorch index pages")
        return
    if not known.verified or not any(matches_constraint(release, stack.torch) for release in known.releases):
        yield f"torch {stack.torch} is newer than any that is known to work"
    if get_release_series(stack.torch) not in rules.load_torch_series():
        return
    variants = known.variants.get(stack.platform or "", ())
    if stack.os and (not variants or (stack.torch_cuda and stack.torch_variant not in variants)):
        yield Conflict(
            kind="no-such-build",
            message=f"torch {stack.torch} has no {stack.torch_variant if variants else 'CUDA'} "
            f"wheel for {stack.platform}",
            fix=f"use {' or '.join(variants)}" if variants else "use a later torch",
            source=known.source,
        )
    if stack.python and not parse_version(known.python[0]) <= parse_version(
        get_release_series(stack.python)
    ) <= parse_version(known.python[1]):
        yield Conflict(
            kind="no-such-build",
            message=f"torch {stack.torch} has wheels for Python {' to '.join(known.python)}, not {stack.python}",
            fix=f"use Python {known.python[1]}",
            source=known.source,
        )
    if (
        stack.glibc
        and stack.torch_cuda
        and properties.get_cxx11_abi(stack)
        and not is_version_in_range(stack.glibc, ">=2.28")
    ):
        yield _make_glibc_conflict(_format_torch(stack), "2.28", stack, rules.load_torch_builds().cxx11_abi_source)
    toolkit = rules.find_toolkit(stack.cuda) if stack.cuda else None
    if toolkit and toolkit.cxx_standard < properties.get_cxx_standard(stack):
        yield Conflict(
            kind="cxx-standard-too-low",
            message=f"torch {stack.torch} needs C++{properties.get_cxx_standard(stack)}, "
            f"and nvcc {stack.cuda} stops at C++{toolkit.cxx_standard}",
            fix="use a later CUDA",
            source=rules.load_torch_builds().cxx_standard_source,
        )


def _check_driver(stack: Stack) -> Findings:
    for cuda in (stack.cuda, stack.torch_cuda):
        if stack.driver and cuda and (toolkit := rules.find_toolkit(cuda)):
            floor = toolkit.driver_floor[stack.os or "linux"]
            if not is_version_in_range(stack.driver, f">={floor}"):
                yield Conflict(
                    kind="driver-too-old",
                    message=f"CUDA {cuda} needs driver {floor} or later, not {stack.driver}",
                    fix=f"update the driver to {floor} or later",
                    source="NVIDIA's release notes: minor-version compatibility",
                )
                return


def _check_gpus(stack: Stack) -> Findings:
    if stack.gpus:
        yield from _get_gpu_conflicts(Stack(**{part: getattr(stack, part) for part in _GPU_PARTS}))


@lru_cache(maxsize=8192)
def _get_gpu_conflicts(stack: Stack) -> tuple[Conflict, ...]:
    return tuple(_find_gpu_conflicts(stack))


def _find_gpu_conflicts(stack: Stack) -> Iterator[Conflict]:
    kernels = properties.get_torch_architectures(stack)
    for gpu in stack.gpus:
        if kernels and not any(can_run_on(code, gpu) for code in kernels):
            yield Conflict(
                kind="no-kernel-image",
                message=f"{_format_torch(stack)} has no kernels for a GPU of architecture {gpu}: "
                f"it holds {', '.join(kernels)}",
                fix="use a torch build that has them",
                source=rules.load_torch_builds().kernels_source,
            )
        if stack.cuda and rules.find_toolkit(stack.cuda) and not properties.select_machine_code(gpu, stack):
            yield _make_architecture_conflict(gpu, stack)


def _make_architecture_conflict(gpu: str, stack: Stack) -> Conflict:
    known = rules.load_gpus().architectures.get(gpu)
    kind, source = "arch-unsupported-by-nvcc", rules.load_gpus().source
    if not known:
        rejecting_tool, fix = f"nvcc {stack.cuda}", "check the GPU's compute capability"
    elif not properties.select_machine_code(gpu, Stack(cuda=stack.cuda)):
        rejecting_tool, fix = f"nvcc {stack.cuda}", f"use CUDA {known.cuda}"
    elif not properties.select_machine_code(gpu, Stack(cuda=stack.cuda, cuda_compiler=stack.cuda_compiler)):
        kind, rejecting_tool, fix = "clang-too-old", str(stack.cuda_compiler), f"use clang {known.clang} or later"
    else:
        rejecting_tool, fix = f"the extension builder of torch {stack.torch}", "use a later torch"
        source = rules.load_torch_builds().arch_list_source
    return Conflict(
        kind=kind, message=f"{rejecting_tool} cannot compile for a GPU of architecture {gpu}", fix=fix, source=source
    )


def _check_availability(stack: Stack) -> Findings:
    if stack.python:
        yield from _check_part_version("python", stack.python, get_release_series(stack.python), stack)
    for compiler in (stack.compiler, stack.cuda_compiler):
        if compiler:
            yield from _check_part_version(compiler.family, compiler.version, _get_compiler_series(compiler), stack)


def _get_compiler_series(compiler: Compiler) -> str:
    return get_release_series(compiler.version, 2 if compiler.family == "msvc" else 1)


def _check_part_version(name: str, release: str, its_series: str, stack: Stack) -> Findings:
    part = rules.load_parts()[name]
    if its_series in part.versions and its_series not in part.unverified:
        return
    # A stack without a channel is already installed on the host, and provision never installs MSVC.
    if stack.cuda_channel and name != "msvc" and parse_version(its_series) < parse_version(part.versions[0]):
        yield _make_release_conflict(name, release, list(part.versions), part.source)
    else:
        yield f"{name} {release} is not known to work"


def _check_packages(stack: Stack) -> Findings:
    for package in map(parse_requirement_bounds, stack.packages):
        for bound in rules.load_known_failures().bound:
            too_new = (
                bound.package == package.name
                and package.oldest
                and is_version_in_range(package.oldest, f">={bound.below}")
            )
            if too_new and bound.when.matches_stack(stack):
                yield Conflict(
                    kind=bound.kind,
                    message=(
                        f"{_format_template(bound.message, stack)}, and cannot use {package.name}{package.specifier}"
                    ),
                    fix=f"use `{package.name}<{bound.below}`",
                    source=bound.source,
                )
        expected_version = properties.get_torch_family_versions(stack).get(package.name)
        if expected_version and (
            (package.oldest and not is_version_in_range(expected_version, f">={package.oldest}"))
            or (package.newest and not is_version_in_range(package.newest, f">={expected_version}"))
        ):
            yield Conflict(
                kind="built-against-other-torch",
                message=(
                    f"torch {stack.torch} goes with {package.name} "
                    f"{expected_version}, not {package.name}{package.specifier}"
                ),
                fix=f"use {package.name} {expected_version}",
                source="pytorch.org: previous versions",
            )


@lru_cache(maxsize=8192)
def _filter_known_failures(cuda: str | None, torch: str | None, projects: tuple[str, ...]) -> list[rules.Failure]:
    """A search checks thousands of stacks that share these parts, which exclude most entries."""
    stack = Stack(cuda=cuda, torch=torch, projects=projects)
    return [failure for failure, when in _index_known_failures() if when.matches_stack(stack)]


@cache
def _index_known_failures() -> list[tuple[rules.Failure, Condition]]:
    return [
        (failure, Condition(cuda=failure.when.cuda, torch=failure.when.torch, project=failure.when.project))
        for failure in rules.load_known_failures().failure
    ]


def _check_known_failures(stack: Stack) -> Findings:
    for failure in _filter_known_failures(stack.cuda, stack.torch, stack.projects):
        if failure.when.matches_stack(stack):
            message = _format_template(failure.message, stack, failure.when.find_project(stack))
            if failure.suspected:
                yield message
            else:
                fix = _format_template(failure.advice, stack)
                yield Conflict(kind=failure.kind, message=message, fix=fix, source=failure.source)


def _format_template(template: str, stack: Stack, project: str | None = None) -> str:
    parts = {name: getattr(stack, name) for name in (*stack.__struct_fields__, "torch_cuda")}
    return template.format(**parts, project=project and project.replace("==", " ").removesuffix(".*"))


def _format_torch(stack: Stack) -> str:
    return f"torch {stack.torch or ''}+{stack.torch_variant}"


def _make_release_conflict(name: str, release: str, known: list[str], source: str) -> Conflict:
    too_old = parse_version(release) < parse_version(known[0])
    return Conflict(
        kind="no-such-release",
        message=f"{name} {release} is older than {known[0]}, the oldest supported"
        if too_old
        else f"there is no {name} {release}",
        fix=f"use one of {', '.join(known)}",
        source=source,
    )


def _make_glibc_conflict(part: str, floor: str, stack: Stack, source: str) -> Conflict:
    message = f"{part} needs glibc {floor} or later, not {stack.glibc}"
    return Conflict(kind="glibc-too-old", message=message, fix="use a newer system, or a container", source=source)
