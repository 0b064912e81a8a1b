"""Pins each extension's source and reads what it requires, without running any of it."""

import graphlib
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from provision.compat.projects import NEWEST_VERSION, get_project_rules
from provision.compat.properties import PYPI
from provision.compat.stack import Stack
from provision.fetch import git
from provision.lock.extension import LockedExtension
from provision.lock.packages import Wheel
from provision.pypi import links, sdist
from provision.pypi.indexes import Indexes
from provision.pypi.project import Project, parse_requirements, read_project
from provision.recipe.model import Extension, Recipe
from provision.resolve.checkouts import describe_extension, get_checkout_directory, get_project_directory
from provision.resolve.prebuilt import PrebuiltFinder
from provision.utils.errors import InputError, RefusedError
from provision.utils.events import Listener
from provision.utils.files import compute_digest
from provision.utils.redact import redact_secrets

_OLDER_RELEASES = 10  # each is a download


class PinOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The earlier pins are preserved while the recipe allows them."""

    recipe: Recipe
    stack: Stack
    previous: tuple[LockedExtension, ...] = ()
    sdists: dict[str, str] = {}  # name -> version, of the dependencies that have no wheel
    exclude_newer: datetime | None = None
    offline: bool = False


def pin_extensions(pin_options: PinOptions, listener: Listener) -> tuple[LockedExtension, ...]:
    """In an order in which they can be built."""
    assert pin_options.stack.platform
    requested_extensions = pin_options.recipe.get_platform_spec(pin_options.stack.platform).extensions
    requested_extensions += tuple(make_implicit_entry(name, version) for name, version in pin_options.sdists.items())
    pinned: dict[str, LockedExtension] = {}
    for extension in requested_extensions:
        pinned_extension = _pin_for_torch(
            extension, pin_options, {other.name for other in requested_extensions}, listener
        )
        if (first := pinned.setdefault(pinned_extension.name, pinned_extension)) is not pinned_extension:
            raise InputError(
                f"`{first.entry}` and `{pinned_extension.entry}` are both the project `{pinned_extension.name}`",
                "keep one",
            )
    for locked in pinned.values():
        for needed in map(Requirement, (*locked.requires, *locked.build_requires)):
            other = pinned.get(needed.name)
            if other and other.version and not needed.specifier.contains(other.version, prereleases=True):
                message = f"`{locked.name}` requires `{needed}`, and `[extensions]` has {other.version}"
                raise RefusedError(message, f"choose another version of `{other.name}`")
    return tuple(
        replace(pinned[name], implicit=pinned[name].entry in pin_options.sdists)
        for name in sort_build_order({name: get_dependency_names(extension) for name, extension in pinned.items()})
    )


def make_implicit_entry(name: str, version: str | None) -> Extension:
    """The entry of a dependency that has only an sdist, which the recipe does not list."""
    return Extension(name=name, version=f"=={version}")


def get_dependency_names(extension: LockedExtension) -> set[str]:
    """The names of all that it requires or imports."""
    required = {Requirement(line).name for line in (*extension.requires, *extension.build_requires)}
    return required.union(get_project_rules(extension.name, extension.version).after)


def sort_build_order(needs: Mapping[str, Iterable[str]]) -> list[str]:
    graph = {name: sorted(needs.keys() & set(needed) - {name}) for name, needed in needs.items()}
    try:
        return list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(f"`{name}`" for name in reversed(error.args[1]))
        raise InputError(f"extensions require each other in a cycle: {cycle}", "remove one of these") from None


def format_project_requirement(extension: LockedExtension) -> str:
    return f"{extension.name}=={extension.version}" if extension.version else extension.name


def get_wheel_requirements(extensions: Sequence[LockedExtension], conda_specs: Sequence[str]) -> tuple[str, ...]:
    extension_names = {extension.name for extension in extensions if not extension.implicit}
    extension_names |= {"cmake"} & {
        spec.rpartition("::")[2].split()[0] for spec in conda_specs
    }  # both would own `bin/cmake`
    lines = {line for extension in extensions for line in (*extension.requires, *extension.build_requires)}
    return tuple(sorted(line for line in lines if Requirement(line).name not in extension_names))


def get_provided_versions(extensions: Sequence[LockedExtension]) -> dict[str, str]:
    """The extension versions that satisfy the requirements of wheels."""
    return {extension.name: extension.version or NEWEST_VERSION for extension in extensions if not extension.implicit}


def fetch_source(
    extension: Extension, locked: LockedExtension, pin_options: PinOptions, to: Path, listener: Listener
) -> Path:
    """The top directory of a pinned source. An sdist is unpacked into `to`."""
    if locked.sdist:
        torch_extension = replace(
            _make_sdist_request(extension, pin_options), specifier=f"=={locked.version}", exclude_newer=None
        )
        return sdist.unpack_sdist(torch_extension, locked.sdist, to, _load_indexes(pin_options), listener)
    assert locked.commit
    return git.checkout_commit(
        _resolve_git_url(extension, pin_options.recipe), locked.commit, listener, offline=pin_options.offline
    )


def _pin_for_torch(
    extension: Extension, pin_options: PinOptions, others: set[str], listener: Listener
) -> LockedExtension:
    """If an sdist excludes the stack's torch, select an older one that the recipe allows."""
    first = pinned_extension = _pin_extension(extension, pin_options, others, listener)
    with suppress(sdist.NoSdistError):
        for _ in range(_OLDER_RELEASES):
            if not (pinned_extension.sdist and _find_unmet_torch_requirement(pinned_extension, pin_options.stack)):
                break
            older = replace(extension, version=f"{extension.version},<{pinned_extension.version}".lstrip(","))
            pinned_extension = _pin_extension(older, pin_options, others, listener)
    if _find_unmet_torch_requirement(pinned_extension, pin_options.stack):
        message = (
            f"`{format_project_requirement(first)}` requires "
            f"`{_find_unmet_torch_requirement(first, pin_options.stack)}`, not {pin_options.stack.torch}"
        )
        raise RefusedError(message, f"choose another `torch` under `[stack]`, or another version of `{first.name}`")
    return pinned_extension


def _find_unmet_torch_requirement(extension: LockedExtension, stack: Stack) -> Requirement | None:
    bounds = (needed for needed in map(Requirement, extension.requires) if needed.name == "torch")
    versions = (f"{stack.torch}", f"{stack.torch}+{stack.torch_variant}")
    return next((bound for bound in bounds if not any(bound.specifier.filter(versions, prereleases=True))), None)


def _pin_extension(
    extension: Extension, pin_options: PinOptions, others: set[str], listener: Listener
) -> LockedExtension:
    if extension.prebuilt:
        return _pin_prebuilt(extension, pin_options, others, listener)
    pinned = LockedExtension(name=extension.name)
    if extension.path:
        project = read_project(get_checkout_directory(extension, pin_options.recipe))
    else:
        pinned = _pin_source(extension, pin_options, listener)
        with tempfile.TemporaryDirectory() as temp_directory:
            root = fetch_source(extension, pinned, pin_options, Path(temp_directory), listener)
            project = read_project(get_project_directory(extension, root), shown=extension.name)
    description = describe_extension(
        extension, replace(project, version=pinned.version or project.version), pin_options.stack, others
    )
    return replace(description, sdist=pinned.sdist, commit=pinned.commit, origin=pinned.origin)


def _pin_prebuilt(
    extension: Extension, pin_options: PinOptions, others: set[str], listener: Listener
) -> LockedExtension:
    stack, indexes, offline = pin_options.stack, _load_indexes(pin_options), pin_options.offline
    previous = [pin.wheel for pin in pin_options.previous if pin.entry == extension.name and pin.wheel]
    finder = PrebuiltFinder(extension.name, extension.version or "", offline=offline)
    link = finder.require_link(stack, next(iter(previous), None))
    wheel = links.pin_link(link, indexes, listener, previous, offline=offline)
    version, requirements = link.version.public, links.read_wheel_requirements(links.get_cached_path(wheel))
    project = Project(name=extension.name, version=version, requires=parse_requirements(requirements, wheel.file))
    return replace(describe_extension(extension, project, stack, others), build_requires=(), wheel=wheel)


def fetch_prebuilt(wheel: Wheel, pin_options: PinOptions, listener: Listener) -> Path:
    """The locked wheel's file, from the cache or from its maker."""
    if path := links.find_cached_file(wheel):
        return path
    finder = PrebuiltFinder(wheel.name, f"=={wheel.version.partition('+')[0]}", offline=pin_options.offline)
    link = finder.require_link(pin_options.stack, wheel)
    return links.fetch_link(link, wheel.sha256, _load_indexes(pin_options), listener, offline=pin_options.offline)


def _pin_source(extension: Extension, pin_options: PinOptions, listener: Listener) -> LockedExtension:
    name = extension.name
    previous_pin = next((locked for locked in pin_options.previous if locked.entry == name), LockedExtension(name=name))
    if extension.git:
        origin = compute_digest([redact_secrets(extension.git), extension.rev])[:16]
        if not (commit := previous_pin.commit if previous_pin.origin == origin else None):
            url = _resolve_git_url(extension, pin_options.recipe)
            commit = git.resolve_revision(url, extension.rev, listener, offline=pin_options.offline)
        return LockedExtension(name=name, commit=commit, origin=origin)
    sdist_request = _make_sdist_request(extension, pin_options)
    allowed = previous_pin.version and SpecifierSet(sdist_request.specifier).contains(
        previous_pin.version, prereleases=True
    )
    if allowed and previous_pin.sdist and previous_pin.sdist.index == sdist_request.index:
        return previous_pin
    number, file = sdist.pin_sdist(sdist_request, _load_indexes(pin_options), listener)
    return LockedExtension(name=name, version=number, sdist=file)


def _make_sdist_request(extension: Extension, pin_options: PinOptions) -> sdist.SdistRequest:
    assert pin_options.stack.platform and pin_options.stack.python
    named = pin_options.recipe.get_platform_spec(pin_options.stack.platform).indexes
    return sdist.SdistRequest(
        name=extension.name,
        specifier=extension.version or "",
        index=next((name for name, index in named.items() if extension.name in index.packages), PYPI),
        python=pin_options.stack.python,
        exclude_newer=pin_options.exclude_newer,
        offline=pin_options.offline,
    )


def _load_indexes(pin_options: PinOptions) -> Indexes:
    return Indexes(pin_options.recipe.get_platform_spec(pin_options.stack.platform or "").indexes)


def _resolve_git_url(extension: Extension, recipe: Recipe) -> str:
    url = os.path.expandvars(extension.git or "")
    local = recipe.path.parent / os.path.expanduser(url)
    return str(local.resolve()) if os.path.isdir(local) else url
