"""The rule data, typed. Each file is read once, when first needed."""

import tomllib
from functools import cache
from pathlib import Path

import msgspec

from provision.compat.conditions import Condition
from provision.utils.versions import get_release_series, parse_version


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of all rule data: a misspelt key in a data file is an error."""


class Toolkit(Rule, frozen=True, kw_only=True):
    driver_floor: dict[str, str]
    driver: dict[str, str]
    gcc: tuple[int, int]
    clang: int
    msvc: tuple[str, str]
    cxx_standard: int
    glibc: str = "2.17"
    channels: dict[str, int] = {}
    updates: dict[str, str] = {}
    cub: str | None = None
    cccl: str | None = None
    verified: bool = True
    source: str


class TorchSeries(Rule, frozen=True, kw_only=True):
    dates: dict[str, str]
    python: tuple[str, str]
    variants: dict[str, tuple[str, ...]]
    pypi: dict[str, str]
    releases: dict[str, dict[str, str]]
    verified: bool = True
    source: str


class Part(Rule, frozen=True, kw_only=True):
    versions: tuple[str, ...]
    unverified: tuple[str, ...]
    source: str


class Stl(Rule, frozen=True, kw_only=True):
    since: str
    cuda: str | None = None
    clang: int
    visual_studio: str


class NumberCase(Rule, frozen=True, kw_only=True):
    when: Condition
    value: int


class Exclusion(Rule, frozen=True, kw_only=True):
    when: Condition
    reason: str
    source: str


class Compilers(Rule, frozen=True, kw_only=True):
    not_default: tuple[Exclusion, ...]
    stl: tuple[Stl, ...]
    stl_source: str
    clang_cuda: dict[str, str]
    clang_cuda_source: str
    clang_libstdcxx: tuple[NumberCase, ...]


class Architecture(Rule, frozen=True, kw_only=True):
    cuda: str
    clang: int = 0
    embedded: bool = False


class Gpus(Rule, frozen=True, kw_only=True):
    architectures: dict[str, Architecture]
    source: str


class ListCase(Rule, frozen=True, kw_only=True):
    when: Condition
    value: tuple[str, ...]


class TorchBuilds(Rule, frozen=True, kw_only=True):
    kernels: tuple[ListCase, ...]
    kernels_source: str
    arch_list: tuple[ListCase, ...]
    arch_list_source: str
    cxx_standard: tuple[NumberCase, ...]
    cxx_standard_source: str
    cxx11_abi: tuple[NumberCase, ...]
    cxx11_abi_source: str


class Failure(Rule, frozen=True, kw_only=True):
    kind: str
    when: Condition
    message: str
    advice: str
    suspected: bool = False
    fixed_in: str | None = None  # the project's first release without it
    source: str


class Bound(Rule, frozen=True, kw_only=True):
    kind: str
    when: Condition
    package: str
    below: str
    message: str
    source: str


class Workaround(Rule, frozen=True, kw_only=True):
    when: Condition
    flags: tuple[str, ...] = ()
    variables: dict[str, str] = {}
    reason: str
    source: str


class KnownFailures(Rule, frozen=True, kw_only=True):
    failure: tuple[Failure, ...]
    bound: tuple[Bound, ...]
    workaround: tuple[Workaround, ...]


def load_rule_file[T](name: str, shape: type[T]) -> T:
    return msgspec.convert(tomllib.loads((Path(__file__).parent / "data" / f"{name}.toml").read_text("utf-8")), shape)


@cache
def load_toolkits() -> dict[str, Toolkit]:
    return load_rule_file("toolkits", dict[str, Toolkit])


@cache
def load_torch_series() -> dict[str, TorchSeries]:
    return load_rule_file("torch", dict[str, TorchSeries])


@cache
def load_parts() -> dict[str, Part]:
    return load_rule_file("parts", dict[str, Part])


@cache
def load_compilers() -> Compilers:
    return load_rule_file("compilers", Compilers)


@cache
def load_gpus() -> Gpus:
    return load_rule_file("gpus", Gpus)


@cache
def load_torch_builds() -> TorchBuilds:
    return load_rule_file("torch_builds", TorchBuilds)


@cache
def load_known_failures() -> KnownFailures:
    return load_rule_file("known_bad", KnownFailures)


@cache
def find_toolkit(cuda: str) -> Toolkit | None:
    """A release newer than the data maps to the newest entry. Return None for a release that does not exist."""
    return _find_entry(cuda, load_toolkits())


@cache
def find_torch_series(torch: str) -> TorchSeries | None:
    return _find_entry(torch, load_torch_series())


@cache
def find_stl(msvc: str) -> Stl | None:
    return next(
        (stl for stl in reversed(load_compilers().stl) if parse_version(stl.since) <= parse_version(msvc)), None
    )


def _find_entry[T](release: str, entries: dict[str, T]) -> T | None:
    newest = max(entries, key=parse_version)
    return entries.get(
        get_release_series(release), entries[newest] if parse_version(release) > parse_version(newest) else None
    )
