"""The CUDA, torch and C++ ABI that a binary package was built for: by its name, extras, version or local version."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Literal

import msgspec

from provision.compat.conditions import parse_requirement_bounds
from provision.compat.rules import Rule, load_rule_file
from provision.compat.stack import Conflict, Stack
from provision.utils.versions import get_major_version, get_release_series, is_version_in_range, parse_version


class _NamedRule(Rule, frozen=True):
    pattern: str
    source: str
    cuda: int | None = None
    libraries: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()


class _VersionedRule(Rule, frozen=True):
    package: str
    part: Literal["cuda", "torch"]
    releases: dict[str, str]
    source: str


class _BinaryRules(Rule, frozen=True):
    named: tuple[_NamedRule, ...]
    versioned: tuple[_VersionedRule, ...]


class BinaryTarget(msgspec.Struct, frozen=True, kw_only=True):
    """What a binary was built for; None where it does not say. `cuda` is `12`, `12.8` or `cpu`."""

    torch: str | None = None
    cuda: str | None = None
    cxx11_abi: bool | None = None

    def matches_stack(self, stack: Stack, cxx11_abi: bool | None) -> bool:
        """Minor versions of CUDA are binary compatible. A CPU build of a torch extension does not match."""
        return (
            self.torch in (None, get_release_series(stack.torch or "0"))
            and (self.cuda or "").partition(".")[0] in ("", str(get_major_version(stack.cuda or "0")))
            and self.cxx11_abi in (None, cxx11_abi)
        )


def parse_local_version(version: str) -> BinaryTarget:
    """Read `+pt28cu128`, `+pt2.8.0cu128`, `+cu12torch2.8cxx11abiTRUE` or `+cu.12.8.torch.2.9`."""
    local = version.partition("+")[2].lower()
    torch = re.search(r"(?:torch\.?|pt)([12])\.?(\d+)", local)
    cuda = re.search(r"cu(?:da)?\.?(1\d|9)\.?(\d)?", local)
    abi = re.search(r"cxx11abi(true|false)", local)
    return BinaryTarget(
        torch=f"{torch[1]}.{torch[2]}" if torch else None,
        cuda=".".join(filter(None, cuda.groups())) if cuda else "cpu" if torch and "cpu" in local else None,
        cxx11_abi=abi[1] == "true" if abi else None,
    )


def find_wheel_target(requirement: str) -> BinaryTarget:
    """The target in the local version of a requirement's pin or wheel file."""
    local = re.search(r"(?:==[\w.!]+|-[\w.!]+(?=[^/]*\.whl))(?:\+|%2[Bb])([\w.]+)", requirement)
    return parse_local_version(f"+{local[1]}" if local else "")


@cache
def find_required_cuda(requirement: str) -> tuple[int, str] | None:
    """The CUDA major version in the name or the extras of `requirement`, and the source of that rule."""
    majors = (
        (rule.cuda or (match.lastindex and int(match[1])), rule) for rule, match in _match_named_rules(requirement)
    )
    return next(((major, rule.source) for major, rule in majors if major), None)


def list_undeclared_libraries(requirements: Iterable[str]) -> set[str]:
    return {
        name for requirement in requirements for rule, _ in _match_named_rules(requirement) for name in rule.libraries
    }


def list_undeclared_constraints(requirements: Iterable[str]) -> list[str]:
    return [
        line for requirement in requirements for rule, _ in _match_named_rules(requirement) for line in rule.constraints
    ]


def list_version_bounds(stack: Stack) -> Iterator[tuple[_VersionedRule, str]]:
    """Yield each package's rule, and the range of its versions that were built for `stack`."""
    for rule in _load_rules().versioned:
        for part_range, versions in rule.releases.items():
            if (version := getattr(stack, rule.part)) and is_version_in_range(version, part_range):
                yield rule, versions


def check_binary_packages(stack: Stack) -> Iterator[Conflict]:
    for requirement in stack.packages:
        package, target = parse_requirement_bounds(requirement), _find_cached_target(requirement)
        required = find_required_cuda(requirement)
        if target.cuda and target.cuda != "cpu":
            required = get_major_version(target.cuda), "its local version"
        if required and stack.cuda and get_major_version(stack.cuda) != required[0]:
            message = f"{package.name} needs CUDA {required[0]}, not {stack.cuda}"
            yield Conflict(
                kind="mixed-toolkit-components", message=message, fix=f"use CUDA {required[0]}", source=required[1]
            )
        if target.torch and stack.torch and get_release_series(stack.torch) != target.torch:
            message = f"{package.name} was built for torch {target.torch}, not {stack.torch}"
            yield Conflict(
                kind="built-against-other-torch",
                message=message,
                fix=f"use torch {target.torch}",
                source="its local version",
            )
        for rule, versions in list_version_bounds(stack) if package.specifier else ():
            if rule.package != package.name:
                continue
            oldest = parse_requirement_bounds(rule.package + versions).oldest or "0"
            is_too_old = package.newest and not is_version_in_range(package.newest, f">={oldest}")
            is_too_new = (
                package.oldest
                and parse_version(package.oldest) > parse_version(oldest)
                and not is_version_in_range(package.oldest, versions)
            )
            if is_too_old or is_too_new:
                part = f"{'CUDA' if rule.part == 'cuda' else 'torch'} {getattr(stack, rule.part)}"
                yield Conflict(
                    kind="built-against-other-torch" if rule.part == "torch" else "mixed-toolkit-components",
                    message=f"{part} goes with {rule.package}{versions}, not {rule.package}{package.specifier}",
                    fix=f"use `{rule.package}{versions}`",
                    source=rule.source,
                )


_find_cached_target = cache(find_wheel_target)


def _match_named_rules(requirement: str) -> Iterator[tuple[_NamedRule, re.Match[str]]]:
    name, extras = re.findall(r"^([\w.-]*)\s*(?:\[([^\]]*)\])?", requirement)[0]
    text = re.sub(r"[_.]", "-", f"{name}[{extras}]".lower())
    return ((rule, match) for rule in _load_rules().named if (match := re.match(rule.pattern, text)))


@cache
def _load_rules() -> _BinaryRules:
    return load_rule_file("binary_packages", _BinaryRules)
