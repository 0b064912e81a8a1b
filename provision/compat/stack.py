"""A stack, the parts that must be mutually compatible, and the result of checking it."""

from typing import Literal

import msgspec

from provision.utils.platforms import PLATFORMS


class Compiler(msgspec.Struct, frozen=True, kw_only=True):
    family: str  # gcc, clang or msvc
    version: str

    def __str__(self) -> str:
        return f"{self.family} {self.version}"


class Stack(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Any part may be unknown; rules on an unknown part do not apply."""

    platform: str | None = None
    python: str | None = None
    cuda: str | None = None  # `12.8`, the update `12.8.1`, or nvcc's own `12.8.93`
    cuda_channel: str | None = None
    compiler: Compiler | None = None
    toolsets: str | None = None  # MSVC is detected, not installed: the recipe's constraint on it
    cuda_compiler: Compiler | None = None  # None is nvcc
    torch: str | None = None
    torch_variant: str | None = None  # `cu128` or `cpu`
    torch_on_pypi: bool = False  # detected for a torch that is newer than the rule data
    gpus: tuple[str, ...] = ()
    driver: str | None = None
    glibc: str | None = None  # the run-time glibc
    sysroot: str | None = None  # the glibc whose headers the compiler sees
    projects: tuple[str, ...] = ()  # to be built in it, as requirements: `pytorch3d==0.7.3`
    packages: tuple[str, ...] = ()  # installed beside torch, as requirements: `numpy==2.1.2`

    @property
    def os(self) -> str | None:
        return PLATFORMS[self.platform].os if self.platform in PLATFORMS else None

    @property
    def torch_cuda(self) -> str | None:
        """The CUDA that torch's wheel was built with."""
        variant = self.torch_variant
        return f"{variant[2:-1]}.{variant[-1]}" if variant and variant.startswith("cu") else None


def format_torch_variant(cuda: str) -> str:
    """`12.8` is `cu128`."""
    return "cu" + "".join(cuda.split(".")[:2])


class Conflict(msgspec.Struct, frozen=True, kw_only=True):
    kind: str
    message: str
    fix: str
    source: str


class CompatibilityResult(msgspec.Struct, frozen=True, kw_only=True):
    """`unverified` lists what is not known to work, though no rule refuses it."""

    conflicts: tuple[Conflict, ...]
    unverified: tuple[str, ...]

    @property
    def status(self) -> Literal["known good", "unverified", "known bad"]:
        return "known bad" if self.conflicts else "unverified" if self.unverified else "known good"
