"""Selects the unset parts of a request: the newest combination that violates no rule."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache

from msgspec.structs import replace

from provision.compat import rules
from provision.compat.check import check_compatibility
from provision.compat.request import StackRequest
from provision.compat.stack import Compiler, Stack, format_torch_variant
from provision.recipe.model import CompilerSpec
from provision.utils.platforms import is_windows
from provision.utils.versions import (
    get_major_version,
    get_release_series,
    is_range,
    is_version_in_range,
    matches_constraint,
    parse_version,
)

# As `cuda`: unlike leaving it open, this also allows a minor version other than torch's.
ANY_MINOR = ">=0"

Rank = tuple[int, int, int]


@lru_cache(maxsize=1024)
def select_stack(request: StackRequest, *, only_working: bool = False) -> Stack | None:
    """The best stack for `request`. If all conflict: the one with the fewest conflicts, or None if `only_working`."""
    best, best_rank = None, (1, 0, 0) if only_working else (99, 0, 0)
    for base in _generate_base_stacks(request):
        if rank_stack(base) >= best_rank:  # adding parts never improves the rank
            continue
        stack = _select_python(_select_compilers(base, request), request)
        if rank_stack(stack) < best_rank:
            best, best_rank = stack, rank_stack(stack)
            if not any(best_rank):
                break
    return best


@cache
def list_torch_releases() -> tuple[str, ...]:
    return tuple(release for known in rules.load_torch_series().values() for release in known.releases)


def get_default_compiler(platform: str) -> str:
    return "msvc" if is_windows(platform) else "gcc"


@lru_cache(maxsize=1 << 16)
def rank_stack(stack: Stack) -> Rank:
    """Lower is better: conflicts, then unverified parts, then the distance between nvcc and torch's CUDA."""
    compatibility = check_compatibility(stack)
    preference_rank = (
        abs(parse_version(stack.cuda).minor - parse_version(stack.torch_cuda).minor)
        if stack.cuda and stack.torch_cuda
        else 0
    )
    return len(compatibility.conflicts), len(compatibility.unverified), preference_rank


def _select_best(stacks: Iterable[Stack], floor: Stack) -> Stack:
    """The first stack that ranks no worse than `floor`, else the best one."""
    seen = []
    for stack in stacks:
        if rank_stack(stack) == rank_stack(floor):
            return stack
        seen.append(stack)
    return min(seen, key=rank_stack)


@cache
def _filter_versions(requested: str | None, known: Sequence[str]) -> tuple[str, ...]:
    """The known versions that `requested` allows, newest first. If there is none, the version that it names."""
    requested = requested or "*"
    if not is_range(requested) and requested.count(".") > known[0].count("."):  # `14.0.0` does not mean 14.*
        return (requested,)
    if matching := [name for name in known if matches_constraint(name, requested)]:
        return tuple(sorted(matching, key=parse_version, reverse=True))
    if not is_range(requested):
        return (requested if "." in requested or "." not in known[0] else f"{requested}.0",)
    if matching := [name for name in known if is_version_in_range(name, requested)]:
        return tuple(sorted(matching, key=parse_version, reverse=True))
    ends = sorted(re.findall(r"[0-9]+(?:\.[0-9]+)*", requested), key=parse_version)
    nearby = [name for end in ends for name in (end if "." in end else f"{end}.0", *_get_adjacent_releases(end))]
    return (next((name for name in nearby if matches_constraint(name, requested)), "0.0"),)


def _get_adjacent_releases(release: str) -> tuple[str, str]:
    first, second = parse_version(release).major, parse_version(release).minor
    return f"{first}.{second + 1}", f"{first}.{second - 1}" if second else f"{max(first - 1, 0)}.0"


def _generate_base_stacks(request: StackRequest) -> Iterator[Stack]:
    requested = request.stack
    old_system = request.glibc is not None and not is_version_in_range(request.glibc, ">=2.28")
    start = Stack(
        platform=request.platform,
        gpus=request.gpus,
        driver=request.driver,
        glibc=request.glibc,
        sysroot=None if is_windows(request.platform) else "2.17" if old_system else "2.28",
        projects=requested.projects,
        packages=request.packages,
    )
    toolkits = _filter_toolkits(requested.cuda or "*")
    for torch in _filter_versions(requested.torch, list_torch_releases()) if requested.torch else (None,):
        for variant in _list_variants(torch, request, toolkits[0]) if torch else (None,):
            base = replace(start, torch=torch, torch_variant=variant)
            for cuda in _filter_toolkits_for_torch(base.torch_cuda, requested.cuda, toolkits):
                channels = toolkit.channels if (toolkit := rules.find_toolkit(cuda)) else {}
                # The default is the first channel that has the release, independent of the other parts.
                yield replace(base, cuda=cuda, cuda_channel=requested.cuda_channel or next(iter(channels), "nvidia"))


@cache
def _filter_toolkits(requested: str) -> tuple[str, ...]:
    """Release series, or update releases if `requested` is that exact. An nvcc version maps to its release."""
    known = rules.load_toolkits()
    releases = []
    for name in _filter_versions(requested, tuple(known)):
        toolkit = rules.find_toolkit(name)
        updates = toolkit.updates if toolkit else {}
        if name in known and re.search(rf"\b{re.escape(name)}\.[0-9]", requested):
            releases += [release for release in reversed(updates) if matches_constraint(release, requested)] or [name]
        else:
            releases.append(next((release for release in reversed(updates) if updates[release] == name), name))
    return tuple(releases)


def _list_variants(torch: str, request: StackRequest, newest_toolkit: str) -> Sequence[str | None]:
    known = rules.find_torch_series(torch)
    if request.stack.torch_variant or not known:
        return (request.stack.torch_variant,)
    if (
        get_release_series(torch) not in rules.load_torch_series()
        and request.stack.cuda
        and not is_range(request.stack.cuda)
    ):
        return (format_torch_variant(newest_toolkit),)
    on_pypi = known.pypi.get(request.platform)
    variants = reversed(known.variants.get(request.platform, ()))
    return sorted(variants, key=lambda variant: variant != on_pypi) or (None,)


@cache
def _filter_toolkits_for_torch(torch_cuda: str | None, requested: str | None, allowed: Sequence[str]) -> Sequence[str]:
    if not torch_cuda:
        return allowed
    if requested in (None, "*"):
        return (torch_cuda,)
    same_series = [name for name in allowed if get_release_series(name) == torch_cuda]
    same_major = [
        name for name in allowed if get_major_version(name) == get_major_version(torch_cuda) and name not in same_series
    ]
    return (
        [*same_series, *same_major]
        if requested == ANY_MINOR and (same_series or same_major)
        else same_series or same_major or allowed[:1]
    )


@cache
def _list_compilers(requested: CompilerSpec) -> list[Compiler]:
    versions = _filter_versions(requested.version, rules.load_parts()[requested.family].versions)
    return [Compiler(family=requested.family, version=name) for name in versions]


def find_exclusion_reason(stack: Stack) -> str | None:
    """The reason why the stack's compiler is not a default for its toolkit."""
    return next((rule.reason for rule in rules.load_compilers().not_default if rule.when.matches_stack(stack)), None)


def _select_compilers(base: Stack, request: StackRequest) -> Stack:
    hosts = _list_compilers(request.stack.compiler or CompilerSpec(family=get_default_compiler(request.platform)))

    def pair_with_host_compiler(stack: Stack) -> Stack:
        candidates = (replace(stack, compiler=host) for host in hosts)
        return _select_best(sorted(candidates, key=lambda candidate: bool(find_exclusion_reason(candidate))), stack)

    clang = request.stack.cuda_compiler
    if not clang or clang.family == "nvcc":
        return pair_with_host_compiler(base)
    return _select_best(
        (pair_with_host_compiler(replace(base, cuda_compiler=compiler)) for compiler in _list_compilers(clang)), base
    )


def _select_python(stack: Stack, request: StackRequest) -> Stack:
    pythons = _filter_versions(request.stack.python, rules.load_parts()["python"].versions)
    return _select_best((replace(stack, python=python) for python in pythons), stack)
