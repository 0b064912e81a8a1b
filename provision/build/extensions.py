"""Installs the locked extensions into an environment."""

import os
import shutil
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from provision.build import cache
from provision.build.installed import ExtensionRegistry, InstalledExtension, make_extension_check
from provision.build.patches import add_patch_digest, resolve_patch_paths
from provision.build.request import BuildRequest, get_key_parts, get_stack_key_parts
from provision.build.requirements import InstalledPackages
from provision.build.source_tree import SourceTree, read_published_tree, read_tree
from provision.build.target import BuildTarget, make_build_target
from provision.build.wheels import ensure_wheel, get_staging_directory, is_reusable
from provision.compat.projects import get_project_rules
from provision.environment.model import Environment
from provision.lock.extension import LockedExtension
from provision.lock.model import Lock
from provision.recipe.model import Extension, Recipe
from provision.resolve.checkouts import get_checkout_directory, get_project_directory, has_checkout
from provision.resolve.extensions import (
    PinOptions,
    fetch_prebuilt,
    fetch_source,
    get_dependency_names,
    make_implicit_entry,
    sort_build_order,
)
from provision.resolve.prebuilt import find_publisher
from provision.utils.checks import Check
from provision.utils.errors import InputError
from provision.utils.events import Listener, Notice, ignore_event
from provision.utils.files import compute_digest


def install_extensions(
    environment: Environment,
    lock: Lock,
    recipe: Recipe,
    listener: Listener,
    *,
    offline: bool = False,
    files: Mapping[str, Path] | None = None,
) -> list[Check]:
    """`files` may contain wheels from another machine.

    A failure leaves the environment valid, without later extensions.
    """
    target, extensions = make_build_target(environment), ExtensionRegistry(environment)
    locked_extensions = _get_locked_extensions(environment, lock, recipe)
    extensions.state.checkouts = {
        str(get_checkout_directory(entry, recipe)): entry
        for entry, _ in locked_extensions.values()
        if has_checkout(entry, recipe)
    }
    extensions.save()
    shutil.rmtree(get_staging_directory(target), ignore_errors=True)
    _remove_stale(extensions, locked_extensions.keys(), target, listener)
    wheels = (path for file, path in (files or {}).items() if file.endswith(".whl"))
    packed = {entry.name: entry.parts for entry in map(cache.import_wheel, wheels) if entry}
    pin_options = PinOptions(recipe=recipe, stack=environment.stack, offline=offline)
    needs = {name: get_dependency_names(locked) for name, (_, locked) in locked_extensions.items()}
    for name in _sort_extensions(needs, InstalledPackages(extensions)):
        entry, locked = locked_extensions[name]
        installed_extension = extensions.installed.get(name)
        if installed_extension and installed_extension.packed and not has_checkout(entry, recipe):
            packed.setdefault(name, installed_extension.built.parts)
        request = _make_request(
            entry, locked, pin_options, InstalledPackages(extensions), target, packed.get(name), listener
        )
        if installed_extension and installed_extension.listed and is_installed(extensions, request, target):
            continue
        if (
            installed_extension
            and not installed_extension.built.editable
            and (stored_wheel := extensions.find_wheel(name))
        ):
            cache.import_wheel(stored_wheel)
        with ensure_wheel(request, target, listener) as (built, wheel):
            extensions.install(
                name, InstalledExtension(built=built, listed=True, packed=bool(request.packed_parts)), wheel
            )
    return [
        make_extension_check(name, installed_extension.built)
        for name, installed_extension in extensions.installed.items()
    ]


def are_extensions_current(environment: Environment, lock: Lock, recipe: Recipe) -> bool:
    """Whether every extension is installed, and its source and other inputs are unchanged."""
    target, extensions = make_build_target(environment), ExtensionRegistry(environment)
    pin_options, packages = PinOptions(recipe=recipe, stack=environment.stack), InstalledPackages(extensions)
    for name, (entry, locked) in _get_locked_extensions(environment, lock, recipe).items():
        if not (installed_extension := extensions.installed.get(name)) or not installed_extension.listed:
            return False
        if entry.path and not installed_extension.packed and not has_checkout(entry, recipe):
            return False
        packed_parts = installed_extension.built.parts if installed_extension.packed else None
        request = _make_request(entry, locked, pin_options, packages, target, packed_parts, ignore_event)
        if not is_installed(extensions, request, target):
            return False
    return True


def compute_source_digest(tree: SourceTree, entry: Extension) -> str:
    """An editable install refers to its checkout, so its digest includes the checkout path."""
    return compute_digest([tree.compute_digest(), str(tree.project)]) if entry.editable else tree.compute_digest()


def make_build_request(
    entry: Extension,
    locked: LockedExtension,
    source: str,
    tree: Callable[[Path], SourceTree],
    packages: InstalledPackages,
    target: BuildTarget,
) -> BuildRequest:
    patches = tuple(map(Path, entry.patches))
    return BuildRequest(
        name=locked.name,
        source=add_patch_digest(source, patches),
        patches=patches,
        tree=tree,
        known=get_project_rules(locked.name, locked.version, target.cuda),
        variables=entry.env,
        build_requires=packages.get_build_requirements(locked),
        builds_on=packages.get_dependency_keys(locked),
        editable=entry.editable,
    )


def make_checkout_request(
    entry: Extension, locked: LockedExtension, tree: SourceTree, packages: InstalledPackages, target: BuildTarget
) -> BuildRequest:
    request = make_build_request(entry, locked, compute_source_digest(tree, entry), lambda _: tree, packages, target)
    return replace(request, checkout=tree.project, source_root=tree.root)


def is_installed(extensions: ExtensionRegistry, request: BuildRequest, target: BuildTarget) -> bool:
    """Whether the installed extension matches `request` and was inspected with the current packages."""
    if not (installed_extension := extensions.installed.get(request.name)):
        return False
    is_same = (installed_extension.built.parts, installed_extension.built.packages) == (
        get_key_parts(request, target),
        target.packages,
    )
    is_intact = extensions.is_intact(request.name) and (extensions.directory / installed_extension.built.file).is_file()
    return (
        is_same
        and is_intact
        and is_reusable(installed_extension.built, request, target, installed_ns=installed_extension.installed_ns or 1)
    )


def _get_locked_extensions(
    environment: Environment, lock: Lock, recipe: Recipe
) -> dict[str, tuple[Extension, LockedExtension]]:
    platform = environment.stack.platform or ""
    entries = {entry.name: entry for entry in recipe.get_platform_spec(platform).extensions}
    pinned = lock.extensions.get(platform, ())
    entries |= {pin.entry: make_implicit_entry(pin.entry, pin.version) for pin in pinned if pin.implicit}
    kinds = {(name, entry.version is not None, bool(entry.git)) for name, entry in entries.items()}
    if differing := kinds ^ {
        (extension.entry, bool(extension.sdist or extension.wheel), bool(extension.commit)) for extension in pinned
    }:
        raise InputError(f"the lock and the recipe differ on `{min(differing)[0]}`", "run `provision lock`")
    entries = {
        name: replace(entry, patches=tuple(map(str, resolve_patch_paths(entry, recipe.path))))
        for name, entry in entries.items()
    }
    return {extension.name: (entries[extension.entry], extension) for extension in pinned}


def _remove_stale(
    extensions: ExtensionRegistry, locked_names: Set[str], target: BuildTarget, listener: Listener
) -> None:
    """Runs before any build, so that a failure cannot leave a binary that was built for another torch."""
    for name, installed_extension in list(extensions.installed.items()):
        fits = get_stack_key_parts(target).items() <= installed_extension.built.parts.items()
        if name in locked_names or installed_extension.listed or extensions.is_replaced(name):
            if name not in locked_names or not fits:
                extensions.remove(name)
        elif fits and extensions.is_intact(name):
            continue
        elif fits and not installed_extension.built.editable and (wheel := extensions.find_wheel(name)):
            extensions.install(name, installed_extension, wheel)
        else:
            reason = "its files have changed" if fits else "it was built for another stack"
            listener(Notice(text=f"removed {name}, since {reason}: run `provision build` on it again"))
            extensions.remove(name)


def _sort_extensions(needs: Mapping[str, set[str]], packages: InstalledPackages) -> list[str]:
    """An extension may import another through a wheel, as detectron2 does antlr4's runtime through omegaconf."""
    if len(needs) > 1:
        with suppress(InputError):  # wheels may require each other in a cycle
            return sort_build_order(
                {name: packages.get_transitive_requirements(needed) for name, needed in needs.items()}
            )
    return list(needs)


def _make_request(
    entry: Extension,
    locked: LockedExtension,
    pin_options: PinOptions,
    packages: InstalledPackages,
    target: BuildTarget,
    packed_parts: dict[str, str] | None,
    listener: Listener,
) -> BuildRequest:
    """`packed_parts` is the key of a pack's wheel, which is used if it was built for this stack and source."""

    def get_tree(download_directory: Path) -> SourceTree:
        if entry.path:
            return read_tree(get_checkout_directory(entry, pin_options.recipe))
        if find_publisher(locked.name) and pin_options.stack.torch:
            listener(Notice(text=f"the makers of {locked.name} publish wheels: `prebuilt = true` may avoid this build"))
        root = fetch_source(entry, locked, pin_options, download_directory, listener)
        return read_published_tree(get_project_directory(entry, root), root)

    is_packed = packed_parts and get_stack_key_parts(target).items() <= packed_parts.items()
    if packed_parts and is_packed and not all(map(os.path.exists, entry.patches)):  # a pack holds no patches
        source, entry = packed_parts["source"], replace(entry, patches=())
    elif not entry.path:
        source = compute_digest(
            [locked.commit, (file := locked.sdist or locked.wheel) and file.sha256, entry.subdirectory]
        )
    elif packed_parts and is_packed and not has_checkout(entry, pin_options.recipe):
        source, entry = packed_parts["source"], replace(entry, patches=())
    else:
        return make_checkout_request(entry, locked, get_tree(Path()), packages, target)
    request = make_build_request(entry, locked, source, get_tree, packages, target)
    if wheel := locked.wheel:
        request = replace(request, fetch_prebuilt=lambda: fetch_prebuilt(wheel, pin_options, listener))
    return (
        replace(request, packed_parts=packed_parts)
        if packed_parts and is_packed and packed_parts["source"] == request.source
        else request
    )
