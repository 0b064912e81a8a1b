"""A build request: a source and every setting that affects the result."""

import re
from collections.abc import Callable
from pathlib import Path

import msgspec

from provision.build.compatibility import compute_rules_digest
from provision.build.source_tree import SourceTree
from provision.build.target import BuildTarget
from provision.compat.projects import ProjectRules
from provision.utils.files import compute_digest

KEY_FORMAT = "2"  # increment when the same inputs produce a different wheel


class BuildRequest(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    source: str  # a commit, or the digest of an sdist or a tree
    tree: Callable[[Path], SourceTree]  # receives a directory to unpack into; called only on a cache miss
    known: ProjectRules
    variables: dict[str, str] = {}
    build_requires: dict[str, str] = {}  # name -> installed version
    builds_on: dict[str, str] = {}  # extension name -> cache key
    checkout: Path | None = None  # of a source that the user edits
    source_root: Path | None = None  # the repository around `checkout`
    patches: tuple[Path, ...] = ()  # `source` includes their digest
    source_redirect: tuple[str, str] | None = None  # the checkout, and the patched copy that is compiled instead
    cxx_runtime: Path | None = None  # for a portable wheel: the result of `prepare_cxx_runtime`
    fetch_prebuilt: Callable[[], Path] | None = None  # returns the maker's wheel, which replaces the build
    editable: bool = False
    force: bool = False  # ignore cached wheels and objects
    packed_parts: dict[str, str] | None = None  # the key of the wheel that a pack supplies in place of a build

    @property
    def module(self) -> str:
        """The conventional import name."""
        return re.sub(r"\W", "_", self.name).lower()


def get_requested_variables(request: BuildRequest, target: BuildTarget) -> dict[str, str]:
    """The project's known variables, then the user's."""
    numbers = ";".join(dict.fromkeys(re.sub(r"\D", "", architecture) for architecture in target.architectures))
    known = {name: value.replace("{sm}", numbers) for name, value in request.known.variables.items()}
    variables = known | request.variables
    if request.cxx_runtime:
        flags = variables.get("LDFLAGS", target.variables["LDFLAGS"])
        variables["LDFLAGS"] = f"-L{request.cxx_runtime} -Xlinker --exclude-libs=libstdc++.a {flags}"
        variables["LDSHARED"] = f"{target.variables['CC']} -shared"  # Python's own has `-L` of the prefix first
        variables["LDCXXSHARED"] = f"{target.variables['CXX']} -shared"
    return variables


def get_stack_key_parts(target: BuildTarget) -> dict[str, str]:
    return {**target.toolchain, "architectures": " ".join(target.architectures)}


def get_key_parts(request: BuildRequest, target: BuildTarget) -> dict[str, str]:
    if request.packed_parts:
        return request.packed_parts
    return {
        **get_stack_key_parts(target),
        "format": KEY_FORMAT,
        "source": request.source,
        "build requirements": compute_digest(request.build_requires),
        "builds on": compute_digest(request.builds_on),
        "variables": compute_digest(
            target.settings | get_requested_variables(request, target)
        ),  # a digest, since a value may be a secret
        "flags": compute_digest(
            [request.known.nvcc_flags, request.known.cxx_flags, target.cxx_standard, compute_rules_digest()]
        ),
    }
