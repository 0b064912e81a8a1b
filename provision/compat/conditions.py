"""Evaluates the `when` condition of a rule for a stack."""

from functools import cache

import msgspec

from provision.compat.stack import Compiler, Stack
from provision.utils.versions import get_release_series, is_version_in_range, parse_version

_RANGES = ("torch", "cuda", "torch_cuda", "python", "sysroot", "glibc")


class Condition(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A condition on an unknown part of the stack is false."""

    os: str | None = None
    platform: str | None = None
    channel: str | None = None
    python: str | None = None
    cuda: str | None = None
    torch: str | None = None
    torch_cuda: str | None = None
    glibc: str | None = None
    sysroot: str | None = None
    compiler: str | None = None
    cuda_compiler: str | None = None
    project: str | tuple[str, ...] | None = None
    cuda_differs_from_torch: bool = False

    def matches_stack(self, stack: Stack) -> bool:
        if self.project and not self.find_project(stack):
            return False
        for part in _RANGES:
            if (rule := getattr(self, part)) and not (
                (version := getattr(stack, part)) and is_version_in_range(version, rule)
            ):
                return False
        return (
            self.os in (None, stack.os)
            and self.platform in (None, stack.platform)
            and self.channel in (None, stack.cuda_channel, stack.cuda_channel and "*")
            and _matches_compiler(stack.compiler, self.compiler)
            and (
                not stack.cuda_compiler
                if self.cuda_compiler == "nvcc"
                else _matches_compiler(stack.cuda_compiler, self.cuda_compiler)
            )
            and (not self.cuda_differs_from_torch or has_cuda_mismatch(stack))
        )

    def find_project(self, stack: Stack) -> str | None:
        """The first of the stack's projects that this condition names."""
        rules = (self.project,) if isinstance(self.project, str) else self.project or ()
        return next((project for project in stack.projects for rule in rules if _matches_project(project, rule)), None)


class RequirementBounds(msgspec.Struct, frozen=True, kw_only=True):
    """A requirement, with the ends of the range that it allows; None where it is open."""

    name: str
    specifier: str
    oldest: str | None
    newest: str | None


@cache
def parse_requirement_bounds(requirement: str) -> RequirementBounds:
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    parsed = Requirement(requirement)
    lows, highs = [], []
    for clause in parsed.specifier:
        if clause.operator in ("!=", "==="):
            continue
        number = parse_version(clause.version.removesuffix(".*")).base_version
        if clause.operator in ("==", "~=", ">=", ">"):
            lows.append(number)
        if clause.operator in ("==", "<="):
            highs.append(number)
        elif clause.operator == "~=":
            highs.append(number.rpartition(".")[0])
        elif clause.operator == "<" and any(parse_version(number).release):
            highs.append(_get_previous_series(number))
    return RequirementBounds(
        name=canonicalize_name(parsed.name),
        specifier=str(parsed.specifier),
        oldest=max(lows, key=parse_version, default=None),
        newest=min(highs, key=parse_version, default=None),
    )


def has_cuda_mismatch(stack: Stack) -> bool:
    return bool(stack.cuda and stack.torch_cuda and get_release_series(stack.cuda) != stack.torch_cuda)


def _get_previous_series(number: str) -> str:
    release = list(parse_version(number).release)
    while not release[-1]:
        release.pop()
    return ".".join(map(str, [*release[:-1], release[-1] - 1]))


def _matches_compiler(compiler: Compiler | None, rule: str | None) -> bool:
    if rule is None:
        return True
    family, _, constraint = rule.partition(" ")
    return (
        compiler is not None
        and compiler.family == family
        and (not constraint or is_version_in_range(compiler.version, constraint))
    )


@cache
def _matches_project(project: str, rule: str) -> bool:
    name, _, constraint = rule.partition(" ")
    bounds = parse_requirement_bounds(project)
    return bounds.name == name and (not constraint or is_version_in_range(bounds.newest or "9999", constraint))
