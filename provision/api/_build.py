"""`provision build`: build a checkout in an existing environment."""

import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from provision.api._sync import select_prefix
from provision.build.compatibility import SOURCE_SUFFIXES
from provision.build.compile_commands import write_compile_commands
from provision.build.cxx_runtime import prepare_cxx_runtime
from provision.build.extensions import is_installed, make_checkout_request
from provision.build.installed import ExtensionRegistry, InstalledExtension, make_extension_check
from provision.build.portable import make_portable_wheel
from provision.build.requirements import InstalledPackages
from provision.build.source_tree import read_tree
from provision.build.target import make_build_target
from provision.build.wheels import ensure_wheel
from provision.environment.model import open_environment, resolve_prefix
from provision.environment.prefix import lock_prefix
from provision.pypi.project import is_project, read_project
from provision.recipe.find import find_project_recipe
from provision.recipe.model import Extension
from provision.resolve.checkouts import describe_extension
from provision.utils.checks import Check
from provision.utils.errors import InputError
from provision.utils.events import Listener, Notice, ignore_event
from provision.utils.files import replace_atomically


class BuildResult(msgspec.Struct, frozen=True, kw_only=True):
    """`cached` is true if nothing was compiled. `wheel` is the output path, if a wheel was requested."""

    ok: bool = True
    name: str
    cached: bool
    wheel: str | None = None
    checks: tuple[Check, ...]


def build(
    path: str | Path = ".",
    prefix: str | Path | None = None,
    *,
    wheel_dir: str | Path | None = None,
    editable: bool | None = None,
    env: Mapping[str, str] | None = None,
    force: bool = False,
    environment: str | None = None,
    listener: Listener = ignore_event,
) -> BuildResult:
    """Build the project at `path` and install it, or only write its wheel. The recipe's entry for it applies."""
    prefix, path = select_prefix(prefix, environment), find_checkout(path)
    return build_checkout(path, prefix, wheel_dir=wheel_dir, editable=editable, env=env, force=force, listener=listener)


def find_checkout(path: str | Path) -> str | Path:
    """Return `path`; for `.`, the nearest directory with a Python project, up to the recipe's directory."""
    if Path(path) != Path():
        return path
    recipe_path = find_project_recipe()
    parents = [
        parent for parent in Path.cwd().parents if recipe_path and parent.is_relative_to(recipe_path.absolute().parent)
    ]
    return next(filter(is_project, [Path(), *parents]), Path())


def build_checkout(
    path: str | Path,
    prefix: str | Path,
    *,
    wheel_dir: str | Path | None,
    env: Mapping[str, str] | None,
    force: bool,
    listener: Listener,
    editable: bool | None = None,
    default_glibc: str | None = None,
    check_name: Callable[[str], None] = lambda file_name: None,
) -> BuildResult:
    """The wheel is portable if the recipe or `default_glibc` gives a glibc. `check_name` may refuse its file name."""
    directory = Path(path).expanduser().resolve()
    if not directory.is_dir():
        raise InputError(
            f"`{path}` {'is not a directory' if directory.exists() else 'does not exist'}", "name a checkout"
        )
    if wheel_dir is not None and editable:
        raise InputError("an editable wheel holds no code", "leave out `--editable` or `--wheel`")
    if wheel_dir is not None and Path(wheel_dir).exists() and not Path(wheel_dir).is_dir():
        raise InputError(f"`{wheel_dir}` is not a directory", "give `--wheel` a directory")
    project = read_project(directory)
    with lock_prefix(resolve_prefix(prefix), listener, create=False):
        environment = open_environment(prefix)
        target, extensions = make_build_target(environment), ExtensionRegistry(environment)
        listed = extensions.state.checkouts.get(str(directory))
        entry = listed or Extension(name="-".join(re.findall("[a-z0-9]+", directory.name.lower())) or "checkout")
        in_place = wheel_dir is None and (entry.editable if editable is None else editable)
        entry = msgspec.structs.replace(entry, editable=in_place, env={**entry.env, **(env or {})})
        packages = InstalledPackages(extensions)
        needs = describe_extension(entry, project, environment.stack, others=None)
        if wheel_dir is None:
            extensions.check_not_locked(needs.name)
        if unmet := list(packages.find_unmet((*needs.build_requires, *needs.requires))):
            names = ", ".join(f"`{line}`" for line in unmet)
            listener(Notice(text=f"{needs.name} asks for {names}, which the environment lacks: add to `pypi`"))
        tree = read_tree(directory)
        request = make_checkout_request(entry, needs, tree, packages, target)
        glibc = wheel_dir is not None and not environment.on_windows and (environment.wheel_glibc or default_glibc)
        cxx_runtime = (
            prepare_cxx_runtime(glibc, target)
            if glibc and any(name.endswith(SOURCE_SUFFIXES) for name in tree.files)
            else None
        )
        request = msgspec.structs.replace(request, force=force, cxx_runtime=cxx_runtime)
        if wheel_dir is None and is_installed(extensions, request, target):
            built = extensions.installed[needs.name].built
            write_compile_commands(directory, target)
            return BuildResult(name=needs.name, cached=True, checks=(make_extension_check(needs.name, built),))
        written = None
        with ensure_wheel(request, target, listener) as (built, wheel):
            if wheel_dir is None:
                extensions.install(needs.name, InstalledExtension(built=built, listed=listed == entry), wheel)
                write_compile_commands(directory, target)
            else:
                with tempfile.TemporaryDirectory() as temp_directory:
                    if glibc:
                        wheel = make_portable_wheel(wheel, environment.stack, glibc, target, Path(temp_directory))
                    check_name(wheel.name)
                    with replace_atomically(written := Path(wheel_dir, wheel.name)) as temporary:
                        shutil.copyfile(wheel, temporary)
    checks = (make_extension_check(needs.name, built),)
    return BuildResult(name=needs.name, cached=built.cached, wheel=str(written) if written else None, checks=checks)
