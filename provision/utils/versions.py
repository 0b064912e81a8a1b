"""Comparing the versions of a stack's parts."""

from functools import cache

from packaging.specifiers import SpecifierSet
from packaging.version import Version

parse_version = cache(Version)
_parse_specifiers = cache(SpecifierSet)


def get_release_series(text: str, parts: int = 2) -> str:
    """`12.8.93` belongs to the series `12.8`."""
    return ".".join(map(str, parse_version(text).release[:parts]))


def get_major_version(text: str) -> int:
    return parse_version(text).major


def is_range(constraint: str) -> bool:
    return not constraint[0].isdigit()


def normalize_constraint(constraint: str) -> str:
    """A recipe's version as a PEP 440 specifier: `2.9` means 2.9.x, and `*` anything."""
    if constraint == "*":
        return ""
    return constraint if is_range(constraint) else f"=={constraint.removesuffix('.*')}.*"


@cache
def matches_constraint(candidate: str, constraint: str) -> bool:
    """Whether `candidate` satisfies `constraint`, which is in recipe syntax."""
    return _parse_specifiers(normalize_constraint(constraint)).contains(parse_version(candidate), prereleases=True)


@cache
def is_version_in_range(candidate: str, rule: str) -> bool:
    """Whether a rule's range covers `candidate`. A bare series counts as its last release, which a solver picks."""
    release = parse_version(candidate).release
    return matches_constraint(".".join(map(str, (*release, 999, 999)[:3])), rule)
