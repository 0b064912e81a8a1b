"""An installed environment and the paths of its parts."""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from provision.compat import properties
from provision.compat.stack import Stack
from provision.lock.model import PlatformLock
from provision.standalone import activate, project
from provision.utils.errors import InputError, RefusedError
from provision.utils.platforms import PLATFORMS
from provision.utils.versions import get_release_series

DEFAULT_PREFIX = Path(activate.DEFAULT_PREFIX)
ENVIRONMENT_FILE = "environment.json"


class Environment(msgspec.Struct, frozen=True, kw_only=True):
    """`gpus` are those that it builds for; with none, all that its stack supports."""

    prefix: Path
    locked: PlatformLock
    gpus: tuple[str, ...] = ()
    post_link: tuple[str, ...] = ()  # the conda packages whose post-link scripts may run
    variables: tuple[tuple[str, str], ...] = ()  # the recipe's `[env]`, expanded
    ptx: tuple[str, ...] = ()  # the architectures that builds also embed PTX for
    wheel_glibc: str | None = None  # the recipe's `[target] glibc`

    @property
    def stack(self) -> Stack:
        return msgspec.structs.replace(self.locked.stack, gpus=self.gpus)

    @property
    def platform(self) -> str:
        return self.locked.stack.platform or ""

    @property
    def on_windows(self) -> bool:
        return self.locked.stack.os == "windows"

    @property
    def architectures(self) -> tuple[str, ...]:
        return properties.get_target_architectures(self.stack)

    @property
    def python(self) -> Path:
        return self.prefix / ("python.exe" if self.on_windows else "bin/python")

    @property
    def scripts_directory(self) -> Path:
        return self.prefix / ("Scripts" if self.on_windows else "bin")

    @property
    def site_packages(self) -> Path:
        library = "Lib" if self.on_windows else f"lib/python{get_release_series(self.locked.stack.python or '')}"
        return self.prefix / library / "site-packages"

    @property
    def cuda_home(self) -> Path:
        return self.prefix / "cuda"

    @property
    def state_directory(self) -> Path:
        return self.prefix / activate.STATE_DIRECTORY

    def get_gcc_tool(self, name: str) -> Path:
        """conda's gcc and binutils have the target triple in their names."""
        return self.prefix / "bin" / f"{PLATFORMS[self.platform].gcc_triplet}-{name}"

    def get_variables(self, inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
        """All the variables of a process that runs in it."""
        return activate.apply_activation(activate.read_activation_rows(str(self.prefix)), dict(inherited))


def resolve_prefix(prefix: str | Path | None) -> Path:
    """The real path of `prefix`. A copied link to another project's environment is not followed."""
    path = os.path.abspath(os.path.expanduser(project.find_default_prefix() if prefix is None else prefix))
    if activate.is_copied_link(path):
        raise RefusedError(f"`{path}` was copied, and links to the original's environment", "run `provision create`")
    return Path(os.path.realpath(path))


def open_environment(prefix: str | Path | None = None) -> Environment:
    """Return the environment at `prefix`, or raise an error if it is missing or incomplete."""
    resolved_prefix = resolve_prefix(prefix)
    create_command = (
        f"`provision "
        f"create{'' if resolved_prefix == resolve_prefix(DEFAULT_PREFIX) else f' --prefix {resolved_prefix}'}`"
    )
    if not (resolved_prefix / activate.STATE_DIRECTORY).is_dir():
        raise InputError(
            f"there is no environment at `{resolved_prefix}`",
            f"make one with {create_command}, or name it with `--prefix`",
        )
    environment = read_installed_environment(resolved_prefix)
    if environment and environment.prefix != resolved_prefix:
        message = f"the environment at `{resolved_prefix}` was moved there from `{environment.prefix}`"
        raise RefusedError(message, f"move it back, or rebuild it here with {create_command}")
    if not environment or not activate.read_activation(str(resolved_prefix)):
        raise RefusedError(
            f"the environment at `{resolved_prefix}` is incomplete or damaged", f"repair it with {create_command}"
        )
    return environment


def read_installed_environment(prefix: Path) -> Environment | None:
    """The last completely installed environment at `prefix`, ignoring later modifications."""
    try:
        record = (prefix / activate.STATE_DIRECTORY / ENVIRONMENT_FILE).read_bytes()
        return msgspec.json.decode(record, type=Environment, dec_hook=lambda kind, text: kind(text))
    except (FileNotFoundError, msgspec.DecodeError):
        return None
