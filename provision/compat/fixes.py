"""The smallest changes that make a failing request work."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations

import msgspec
from msgspec.structs import replace

from provision.compat import rules
from provision.compat.binary_packages import find_required_cuda
from provision.compat.check import check_compatibility
from provision.compat.compiler_limits import get_toolset_version
from provision.compat.conditions import parse_requirement_bounds
from provision.compat.request import StackRequest
from provision.compat.selection import ANY_MINOR, get_default_compiler, list_torch_releases, rank_stack, select_stack
from provision.compat.stack import Stack
from provision.recipe.model import CompilerSpec
from provision.recipe.parse import CUDA_CHANNELS
from provision.utils.versions import get_release_series, parse_version

# In ascending order of the cost to the user.
_STACK_KEYS = ("compiler", "cuda_compiler", "python", "cuda_channel", "cuda", "torch")
_KEYS = (*_STACK_KEYS, "packages", "projects")
_MACHINE_KEYS = ("driver", "gpus", "glibc")
_MAX_FIXES = 3


class Fix(msgspec.Struct, frozen=True, kw_only=True):
    """`request` is the failing request with the change applied; `stack` is the stack selected for it."""

    text: str
    request: StackRequest
    stack: Stack
    changes: dict[str, str] = {}  # the recipe's `[stack]` keys, with their new values


def find_fixes(request: StackRequest) -> list[Fix]:
    """Return up to three single-key fixes; if there is none, one fix that changes the fewest keys."""
    keys = [key for key in (*_KEYS, *_MACHINE_KEYS) if _relax_key(request, key) != request]
    # Another GPU is suggested only if no stack exists for this one.
    return _find_smallest_fixes(request, [key for key in keys if key != "gpus"]) or _find_smallest_fixes(request, keys)


def _find_smallest_fixes(request: StackRequest, keys: Sequence[str]) -> list[Fix]:
    for size in range(1, len(keys) + 1):
        fixes = []
        for changed in combinations(keys, size):
            if fix := _find_fix(request, changed):
                fixes.append(fix)
                if size > 1 or len(fixes) == _MAX_FIXES:
                    break
        # Removing a project does not build it, so this fix is tried last.
        complete_fixes = [fix for fix in fixes if len(fix.request.stack.projects) == len(request.stack.projects)]
        if fixes:
            return sorted(complete_fixes or fixes, key=lambda fix: len(check_compatibility(fix.stack).unverified))
    return []


def _find_fix(request: StackRequest, keys: Sequence[str]) -> Fix | None:
    current = request
    for key in keys:
        current = _relax_key(current, key)
    if not (stack := select_stack(current, only_working=True)):
        return None
    texts = []
    for key in reversed(keys):  # fix the costly keys first, so that they change least
        if not (settled := _select_nearest_fix(_generate_alternatives(current, request, key), stack)):
            return None
        texts.append(settled.text)
        current, stack = settled.request, settled.stack
    unverified_reason = " (unverified)" if check_compatibility(stack).unverified else ""
    values = {key: getattr(current.stack, key) for key in reversed(keys) if key in _STACK_KEYS}
    changes = {key.replace("_", "-"): str(value or "nvcc") for key, value in values.items()}
    return Fix(text=" and ".join(texts) + unverified_reason, request=current, stack=stack, changes=changes)


def _select_nearest_fix(alternatives: Iterator[tuple[str, StackRequest]], best: Stack) -> Fix | None:
    """The first fix that ranks as well as leaving the key unset, else the first with the fewest unverified parts."""
    working = []
    for text, candidate in alternatives:
        if stack := select_stack(candidate, only_working=True):
            working.append(Fix(text=text, request=candidate, stack=stack))
            if rank_stack(stack) <= rank_stack(best):
                return working[-1]
    return min(working, key=lambda fix: rank_stack(fix.stack), default=None)


def _replace_stack_keys(request: StackRequest, **changes: object) -> StackRequest:
    return replace(request, stack=replace(request.stack, **changes))


def _relax_key(request: StackRequest, key: str) -> StackRequest:
    if key == "cuda":
        return _replace_stack_keys(request, cuda=ANY_MINOR)
    if key == "torch":
        return _replace_stack_keys(request, torch="*", torch_variant=None) if request.stack.torch else request
    if key == "projects":
        return _replace_stack_keys(request, projects=())
    if key in ("packages", *_MACHINE_KEYS):
        return replace(request, **{key: () if key in ("packages", "gpus") else None})
    return _replace_stack_keys(request, **{key: None})


def _generate_alternatives(
    current: StackRequest, relaxed_request: StackRequest, key: str
) -> Iterator[tuple[str, StackRequest]]:
    """Yield values for `key`, nearest to the requested one first, each with its description."""
    requested = relaxed_request.stack
    if key == "python":
        for python in _sort_by_distance(rules.load_parts()["python"].versions, requested.python):
            yield _format_setting(key, python), _replace_stack_keys(current, python=python)
    elif key == "cuda":
        selected_stack = select_stack(relaxed_request)
        for cuda in _sort_by_distance(
            list(rules.load_toolkits()), requested.cuda or (selected_stack.cuda if selected_stack else None)
        ):
            yield _format_setting(key, cuda), _replace_stack_keys(current, cuda=cuda)
    elif key == "cuda_channel":
        for channel in CUDA_CHANNELS:
            yield _format_setting(key, channel), _replace_stack_keys(current, cuda_channel=channel)
    elif key == "torch":
        if requested.torch_variant:
            yield _format_setting(key, requested.torch), _replace_stack_keys(current, torch=requested.torch)
        for torch in dict.fromkeys(map(get_release_series, _sort_by_distance(list_torch_releases(), requested.torch))):
            yield _format_setting(key, torch), _replace_stack_keys(current, torch=torch)
    elif key in ("compiler", "cuda_compiler"):
        yield from _generate_compiler_alternatives(current, getattr(requested, key), key)
    elif key == "projects":
        yield from _generate_project_alternatives(current, requested.projects)
    elif key == "packages":
        for retained, dropped in _generate_partitions(relaxed_request.packages):
            action = (
                "remove"
                if any(find_required_cuda(package) or "@" in package for package in dropped)
                else "drop the version from"
            )
            yield f"{action} {_format_list(dropped)}", replace(current, packages=retained)
    elif key == "gpus":
        for retained, dropped in _generate_partitions(relaxed_request.gpus):
            yield f"build for another GPU than {_format_list(dropped)}", replace(current, gpus=retained)
    elif key == "driver":
        system = Stack(platform=relaxed_request.platform).os or "linux"
        for floor in sorted(
            {toolkit.driver_floor[system] for toolkit in rules.load_toolkits().values()}, key=parse_version
        ):
            yield f'update the driver to {floor} or later (`driver = "{floor}"`)', replace(current, driver=floor)
    else:
        yield "use a system or a container with glibc 2.28 or later", replace(current, glibc="2.28")


def _generate_compiler_alternatives(
    current: StackRequest, requested: CompilerSpec, key: str
) -> Iterator[tuple[str, StackRequest]]:
    fallback = get_default_compiler(current.platform) if key == "compiler" else "clang"
    for family in dict.fromkeys((requested.family, fallback)):
        if family == "nvcc":
            continue
        for name in _sort_by_distance(
            rules.load_parts()[family].versions, requested.version if family == requested.family else None
        ):
            compiler = CompilerSpec(family=family, version=name)
            toolset = f"install toolset {get_toolset_version(name)} and " if family == "msvc" else ""
            yield toolset + _format_setting(key, str(compiler)), _replace_stack_keys(current, **{key: compiler})
    if key == "cuda_compiler":
        yield _format_setting(key, "nvcc"), current


def _generate_project_alternatives(
    current: StackRequest, projects: tuple[str, ...]
) -> Iterator[tuple[str, StackRequest]]:
    upgrades = []
    for project in projects:
        for failure in rules.load_known_failures().failure:
            if failure.fixed_in and failure.when.find_project(Stack(projects=(project,))):
                newer = f"{parse_requirement_bounds(project).name}=={failure.fixed_in}"
                updated = tuple(newer if other == project else other for other in projects)
                upgrades.append((f"use `{newer}`", _replace_stack_keys(current, projects=updated)))
    yield from upgrades
    if not any(select_stack(candidate, only_working=True) for _, candidate in upgrades):
        for retained, dropped in _generate_partitions(projects):
            yield (
                f"build {_format_list(dropped)} in an environment of its own",
                _replace_stack_keys(current, projects=retained),
            )


def _generate_partitions(items: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Yield (retained, dropped) pairs: each single item, then increasingly long slices from either end."""
    runs = [run for size in range(2, len(items) + 1) for run in (items[:size], items[-size:])]
    for dropped in dict.fromkeys([*((item,) for item in items), *runs]):
        yield tuple(item for item in items if item not in dropped), dropped


def _sort_by_distance(known: Sequence[str], requested: str | None) -> list[str]:
    ordered = sorted(known, key=parse_version)
    number = re.search(r"[0-9]+(\.[0-9]+)*", requested or "")
    index = sum(parse_version(name) < parse_version(number[0]) for name in ordered) if number else len(ordered)
    return sorted(ordered, key=lambda name: abs(ordered.index(name) - index - 0.1))


def _format_setting(key: str, value: str | None) -> str:
    return f'set `{key.replace("_", "-")} = "{value}"`'


def _format_list(items: Sequence[str]) -> str:
    return ", ".join(f"`{item}`" for item in items)
