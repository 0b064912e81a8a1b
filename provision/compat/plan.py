"""The plan for a request: a stack with its reasons, or the conflicts with their fixes."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from provision.compat import properties, rules
from provision.compat.check import check_compatibility
from provision.compat.request import StackRequest
from provision.compat.selection import find_exclusion_reason, select_stack
from provision.compat.stack import Conflict, Stack
from provision.utils.errors import RefusedError
from provision.utils.versions import get_release_series, is_range, is_version_in_range


class Choice(msgspec.Struct, frozen=True, kw_only=True):
    """One platform's stack. When `status` is `known bad`, it is the nearest that works, if there is one."""

    python: str | None = None
    cuda: str | None = None
    compiler: str | None = None
    cuda_compiler: str | None = None
    cuda_channel: str | None = None
    torch: str | None = None
    torch_variant: str | None = None
    torch_index: str | None = None
    architectures: tuple[str, ...] = ()
    cuda_flags: tuple[str, ...] = ()
    bounds: tuple[str, ...] = ()
    status: str
    unverified: tuple[str, ...] = ()
    reasons: dict[str, str] = {}


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    ok: bool
    platforms: dict[str, Choice]
    conflicts: tuple[Conflict, ...]


class ConflictError(RefusedError):
    """The parts of a stack do not fit."""

    def __init__(self, conflicts: tuple[Conflict, ...]) -> None:
        message = "\n".join(f"{conflict.message} (source: {conflict.source})" for conflict in conflicts)
        super().__init__(message, "; ".join(dict.fromkeys(conflict.fix for conflict in conflicts)))
        self.conflicts = conflicts


def create_plan(requests: Iterable[StackRequest]) -> Plan:
    choices = {}
    conflicts: list[Conflict] = []
    for request in requests:
        stack = _select_closest_stack(request)
        if check_compatibility(stack).conflicts:
            conflicts_with_fixes, nearest = _attach_fixes(request, stack)
            conflicts += conflicts_with_fixes
            choices[request.platform] = describe_stack(nearest, "known bad") if nearest else Choice(status="known bad")
        else:
            choices[request.platform] = replace(
                describe_stack(stack, check_compatibility(stack).status), reasons=_explain_selection(request, stack)
            )
    return Plan(ok=not conflicts, platforms=choices, conflicts=tuple(dict.fromkeys(conflicts)))


def select_compatible_stack(request: StackRequest) -> Stack:
    """Return the selected stack, or raise ConflictError."""
    stack = _select_closest_stack(request)
    if check_compatibility(stack).conflicts:
        raise ConflictError(_attach_fixes(request, stack)[0])
    return stack


def describe_stack(stack: Stack, status: str) -> Choice:
    return Choice(
        python=stack.python,
        cuda=stack.cuda,
        compiler=str(stack.compiler),
        cuda_compiler=str(stack.cuda_compiler or "nvcc"),
        cuda_channel=stack.cuda_channel,
        torch=stack.torch,
        torch_variant=stack.torch_variant,
        torch_index=properties.get_torch_index_url(stack),
        architectures=properties.get_target_architectures(stack),
        cuda_flags=properties.get_cuda_flags(stack),
        bounds=properties.get_package_bounds(stack),
        status=status,
        unverified=check_compatibility(stack).unverified,
    )


def _select_closest_stack(request: StackRequest) -> Stack:
    stack = select_stack(request, only_working=True) or select_stack(request)
    assert stack, "every request has at least one candidate"
    return stack


def _attach_fixes(request: StackRequest, stack: Stack) -> tuple[tuple[Conflict, ...], Stack | None]:
    from provision.compat.fixes import find_fixes

    conflicts, stack_conflicts = check_compatibility(stack).conflicts, find_fixes(request)
    if not stack_conflicts:
        return conflicts, None
    if replace(stack_conflicts[0].request, driver=request.driver, glibc=request.glibc) == request:
        # Only the machine conflicts, so report the requirements of the least demanding stack.
        conflicts = check_compatibility(
            replace(stack_conflicts[0].stack, driver=request.driver, glibc=request.glibc)
        ).conflicts
    text = ", or ".join(fix.text for fix in stack_conflicts)
    return tuple(replace(conflict, fix=text) for conflict in conflicts), stack_conflicts[0].stack


def _explain_selection(request: StackRequest, stack: Stack) -> dict[str, str]:
    requested = request.stack
    reasons = {
        "python": _format_reason(requested.python, _explain_newer_version("python", request, stack)),
        "cuda": _format_reason(requested.cuda, _explain_newer_version("cuda", request, stack)),
        "compiler": _format_reason(
            requested.compiler.version if requested.compiler else None,
            _explain_newer_version("compiler", request, stack),
        ),
        "cuda_channel": "the recipe names it" if requested.cuda_channel else f"the default for CUDA {stack.cuda}",
    }
    if stack.cuda_compiler and requested.cuda_compiler:
        reasons["cuda_compiler"] = _format_reason(requested.cuda_compiler.version, None)
    if stack.torch:
        reasons["torch"] = _format_reason(requested.torch, _explain_newer_version("torch", request, stack))
        on_pypi = properties.get_torch_index_url(stack) == properties.PYPI
        reasons["torch_index"] = (
            f"PyPI's wheel for {stack.platform} is {'' if on_pypi else 'not '}{stack.torch_variant}"
        )
        if not requested.cuda or is_range(requested.cuda):
            reasons["cuda"] = f"torch's wheel was built with CUDA {stack.torch_cuda}"
    toolkit = rules.find_toolkit(stack.cuda or "0")
    if toolkit and stack.driver and not is_version_in_range(stack.driver, f">={toolkit.driver[stack.os or 'linux']}"):
        reasons["cuda"] += f"; driver {stack.driver} runs its machine code, though not its PTX"
    return reasons


def _format_reason(requested: str | None, against_newer: str | None) -> str:
    if requested and not is_range(requested):
        return "the recipe names it"
    allowed = f" in `{requested}`" if requested and requested != "*" else ""
    return f"the newest{allowed} that fits" + (f": {against_newer}" if against_newer else "")


def _explain_newer_version(part: str, request: StackRequest, stack: Stack) -> str | None:
    """The reason why the next newer version was not selected."""
    compiler = stack.compiler
    assert compiler and stack.python and stack.cuda
    known, current = {
        "python": (list(rules.load_parts()["python"].versions), get_release_series(stack.python)),
        "cuda": (list(rules.load_toolkits()), get_release_series(stack.cuda)),
        "compiler": (list(rules.load_parts()[compiler.family].versions), compiler.version),
        "torch": (list(rules.load_torch_series()), get_release_series(stack.torch or "0")),
    }[part]
    if current not in known[:-1]:
        return None
    following = known[known.index(current) + 1]
    if part == "compiler":
        other = replace(stack, compiler=replace(compiler, version=following))
    elif part == "python":
        other = replace(stack, python=following)
    else:
        other = _select_closest_stack(replace(request, stack=replace(request.stack, **{part: following})))
    compatibility = check_compatibility(other)
    return next(
        iter([*(conflict.message for conflict in compatibility.conflicts), *compatibility.unverified]),
        find_exclusion_reason(other) if part == "compiler" else None,
    )
