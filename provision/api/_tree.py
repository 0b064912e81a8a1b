"""`provision tree`: the locked packages, and why each is there."""

from collections.abc import Iterable
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Literal

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from provision.api._install import INSTALLED_LOCK_PATH
from provision.api._state import Origin, read_state
from provision.api._sync import select_prefix
from provision.environment.model import Environment, open_environment
from provision.environment.records import find_distributions
from provision.lock.file import read_lock
from provision.recipe.find import find_recipe
from provision.resolve.checkouts import make_marker_environment
from provision.resolve.wheels import BUILD_TOOLS
from provision.utils.errors import InputError, suggest_name


class TreeNode(msgspec.Struct, kw_only=True):
    """`requires` and `required_by` hold keys of `Tree.packages`. `reason` is set if no other package is the cause."""

    name: str
    version: str | None
    kind: Literal["conda", "wheel", "extension"]
    reason: str | None = None
    requires: list[str] = []
    required_by: list[str] = []


class Tree(msgspec.Struct, frozen=True, kw_only=True):
    """A conda package's key in `packages` starts with `conda:`. `roots` are the keys at the top level."""

    ok: bool = True
    roots: tuple[str, ...]
    packages: dict[str, TreeNode]


def tree(
    name: str | None = None, *, invert: bool = False, prefix: str | Path | None = None, environment: str | None = None
) -> Tree:
    """The dependency graph of the installed lock, rooted at `name` if given. `invert` selects the leaves as roots."""
    installed = open_environment(select_prefix(prefix, environment))
    nodes = _build_graph(installed)
    if name is not None:
        roots = [key for key, node in nodes.items() if canonicalize_name(node.name) == canonicalize_name(name)]
        if not roots:
            raise InputError(f"the lock has no `{name}`", suggest_name(name, [node.name for node in nodes.values()]))
    else:
        roots = [key for key, node in nodes.items() if (not node.requires if invert else node.reason)]
    return Tree(roots=tuple(sorted(roots, key=lambda key: (":" in key, key))), packages=nodes)


def _build_graph(environment: Environment) -> dict[str, TreeNode]:
    locked = environment.locked
    extensions = read_lock(environment.prefix / INSTALLED_LOCK_PATH).extensions.get(environment.platform, ())
    nodes = {
        f"conda:{item.name}": TreeNode(name=item.name, version=item.version, kind="conda") for item in locked.conda
    }
    nodes |= {item.name: TreeNode(name=item.name, version=item.version, kind="wheel") for item in locked.wheels}
    nodes |= {item.name: TreeNode(name=item.name, version=item.version, kind="extension") for item in extensions}
    distributions, markers = find_distributions(environment.site_packages), make_marker_environment(locked.stack)
    declared = {item.name: (*item.requires, *item.build_requires) for item in extensions}
    visited: set[tuple[str, str]] = set()

    def add_edges(key: str, dependencies: Iterable[str]) -> None:
        for dependency in dependencies:
            if dependency in nodes and dependency != key and dependency not in nodes[key].requires:
                nodes[key].requires.append(dependency)
                nodes[dependency].required_by.append(key)

    def visit(name: str, extras: Iterable[str] = ()) -> None:
        for extra in ("", *extras) if name in nodes else ():
            if (name, extra) not in visited:
                visited.add((name, extra))
                metadata = PathDistribution(distributions[name][0]).requires if name in distributions else None
                for requirement in _parse_requirements(declared.get(name) or metadata or ()):
                    if not requirement.marker or requirement.marker.evaluate(markers | {"extra": extra}):
                        dependency = canonicalize_name(requirement.name)
                        add_edges(name, [dependency if dependency in nodes else f"conda:{dependency}"])
                        visit(dependency, requirement.extras)

    pypi, conda = _read_listed_packages(environment)
    for requirement in pypi:
        visit(requirement.name, requirement.extras)
    for key in nodes:
        visit(key)
    for conda_package in locked.conda:
        add_edges(f"conda:{conda_package.name}", (f"conda:{spec.split()[0]}" for spec in conda_package.depends))
    listed = {*conda, *(item.name for item in pypi), *(item.name for item in extensions if not item.implicit)}
    for key, node in nodes.items():
        node.requires.sort()
        node.required_by.sort()
        if key in listed:
            node.reason = "in the recipe"
        elif key in ("torch", "conda:python", *BUILD_TOOLS) or not node.required_by:
            node.reason = "part of the stack"
    return nodes


def _read_listed_packages(environment: Environment) -> tuple[list[Requirement], list[str]]:
    if not (origin := read_state(environment.prefix, Origin)):
        return [], []
    platform_spec = find_recipe(origin.recipe, origin.environment).get_platform_spec(environment.platform)
    conda = [f"conda:{spec.rpartition('::')[2].split()[0]}" for spec in platform_spec.conda]
    return list(_parse_requirements(platform_spec.pypi)), conda


def _parse_requirements(lines: Iterable[str]) -> Iterable[Requirement]:
    for line in lines:
        try:
            yield Requirement(line)
        except InvalidRequirement:  # old wheels contain invalid requirements, which uv tolerates
            continue
