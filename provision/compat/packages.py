"""Which packages make up a stack's toolkit and libraries."""

import re
from collections.abc import Iterable
from functools import cache

from provision.compat import rules
from provision.compat.conditions import Condition, has_cuda_mismatch
from provision.compat.stack import Stack


class PackagingScheme(rules.Rule, frozen=True, kw_only=True):
    when: Condition
    label: str | None = None
    nvcc: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    source: str


class Library(rules.Rule, frozen=True, kw_only=True):
    conda: str
    dev: str | None = None
    wheel: str
    link: tuple[str, ...]
    when: Condition = Condition()
    in_toolkit: bool = True
    for_torch: bool = False
    torch_when: Condition = Condition()  # where `for_torch` applies
    for_clang: bool = False


class PackageRules(rules.Rule, frozen=True, kw_only=True):
    era: tuple[PackagingScheme, ...]
    library: dict[str, Library]


@cache
def load_package_rules() -> PackageRules:
    return rules.load_rule_file("packages", PackageRules)


def get_packaging_scheme(stack: Stack) -> PackagingScheme:
    return next(era for era in load_package_rules().era if era.when.matches_stack(stack))


def get_required_libraries(stack: Stack, requested: Iterable[str]) -> tuple[str, ...]:
    """Return `requested` with `all` expanded, plus the libraries that torch's or clang's headers include."""
    implied = (
        name
        for name, library in load_package_rules().library.items()
        if library.when.matches_stack(stack)
        and (
            (library.for_torch and stack.torch and library.torch_when.matches_stack(stack))
            or (library.for_clang and stack.cuda_compiler)
        )
    )
    available = (name for name, library in load_package_rules().library.items() if library.when.matches_stack(stack))
    requested = set(requested)
    return tuple(sorted({*(available if "all" in requested else ()), *requested, *implied} - {"all"}))


def find_libraries_in_wheels(stack: Stack, wheel_names: Iterable[str]) -> dict[str, str]:
    """Each library that the toolkit takes from one of these wheels, with that wheel's name."""
    if stack.os != "linux":
        return {}
    by_unsuffixed_name = {re.sub(r"-cu\d+$", "", name): name for name in wheel_names}
    return {
        name: by_unsuffixed_name[library.wheel]
        for name, library in load_package_rules().library.items()
        # Headers of another minor release would not match nvcc's own.
        if library.wheel in by_unsuffixed_name
        and not (library.in_toolkit and (not stack.torch or has_cuda_mismatch(stack)))
    }
