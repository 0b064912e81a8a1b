"""The validated, normalized content of a recipe."""

import re
from pathlib import Path

import msgspec

from provision.recipe.credentials import strip_credentials
from provision.utils.files import compute_digest
from provision.utils.platforms import PLATFORMS


class CompilerSpec(msgspec.Struct, frozen=True, kw_only=True):
    family: str  # gcc, clang or msvc; nvcc as the CUDA compiler
    version: str = "*"

    def __str__(self) -> str:
        return self.family if self.version == "*" else f"{self.family} {self.version}"


class StackSpec(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`[stack]`. None leaves a part open, except for torch, where it means none."""

    python: str | None = None
    cuda: str | None = None
    torch: str | None = None
    torch_variant: str | None = None
    compiler: CompilerSpec | None = None
    cuda_compiler: CompilerSpec | None = None
    cuda_channel: str | None = None
    cuda_libraries: tuple[str, ...] = ()
    projects: tuple[str, ...] = ()


class Index(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    packages: tuple[str, ...]


class Extension(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One entry of `[extensions]`, with exactly one of `version`, `git` and `path`.

    `version` is a PEP 440 specifier, empty for any. `path` is as written: relative to the recipe's directory.
    """

    name: str
    version: str | None = None
    git: str | None = None
    rev: str | None = None
    path: str | None = None
    subdirectory: str | None = None
    editable: bool = False
    env: dict[str, str] = {}
    requires: tuple[str, ...] = ()
    build_requires: tuple[str, ...] = ()
    prebuilt: bool = False
    patches: tuple[str, ...] = ()


class PlatformSpec(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The recipe's requirements for one operating system, with its `[linux.*]` or `[windows.*]` tables applied."""

    stack: StackSpec = StackSpec()
    gpus: tuple[str, ...] = ()
    ptx: tuple[str, ...] = ()  # those of `gpus` that were written with `+PTX`; not part of the digest
    driver: str | None = None
    glibc: str | None = None
    conda: tuple[str, ...] = ()
    pypi: tuple[str, ...] = ()
    channels: tuple[str, ...] = ()
    post_link: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    exclude_newer: str | None = None
    indexes: dict[str, Index] = {}
    extensions: tuple[Extension, ...] = ()


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    path: Path
    builtin: bool = False
    description: str = ""
    platforms: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()  # `[verify] imports`, which do not affect the lock
    variables: dict[str, str] = {}  # `[env]`
    tasks: dict[str, str] = {}
    environment: str | None = None  # the named environment whose tables have been applied
    environment_names: tuple[str, ...] = ()
    linux: PlatformSpec = PlatformSpec()
    windows: PlatformSpec = PlatformSpec()

    @property
    def name(self) -> str:
        """How the command line names it."""
        return self.path.stem if self.builtin else str(self.path)

    @property
    def lock_path(self) -> Path:
        name = ".".join(filter(None, (self.path.stem, self.environment, "lock")))
        if self.path.absolute().parent.name == "recipes":
            return self.path.absolute().parent.with_name("lockfiles") / name
        return self.path.with_name(name)

    def expand_variables(self, prefix: Path) -> dict[str, str]:
        """`[env]` with `$PROVISION_PROJECT` and `$PROVISION_ENV` replaced. Any other `$` is text."""
        values = {"PROJECT": str(self.path.absolute().parent), "ENV": str(prefix)}
        pattern = re.compile(r"\$(?:PROVISION_(PROJECT|ENV)\b|\{PROVISION_(PROJECT|ENV)\})")
        return {
            name: pattern.sub(lambda match: values[match[1] or match[2]], value)
            for name, value in self.variables.items()
        }

    def get_platform_spec(self, platform: str) -> PlatformSpec:
        return self.windows if PLATFORMS[platform].os == "windows" else self.linux

    def compute_digest(self) -> str:
        """A digest that is independent of comments, order, spelling, credentials and index URLs."""
        return compute_digest([self.platforms, _strip_urls(self.linux), _strip_urls(self.windows)])


def _strip_urls(platform_spec: PlatformSpec) -> PlatformSpec:
    indexes = {name: Index(url="", packages=index.packages) for name, index in platform_spec.indexes.items()}
    extensions = tuple(
        msgspec.structs.replace(extension, git=extension.git and strip_credentials(extension.git))
        for extension in platform_spec.extensions
    )
    return msgspec.structs.replace(
        platform_spec,
        indexes=indexes,
        extensions=extensions,
        ptx=(),
        pypi=tuple(sorted(map(strip_credentials, platform_spec.pypi))),
        find_links=tuple(map(strip_credentials, platform_spec.find_links)),
    )
