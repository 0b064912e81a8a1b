"""What a lock holds: exact packages, named by channel or index and never by URL."""

import msgspec

from provision.compat.request import Assumptions
from provision.compat.stack import Stack
from provision.lock.extension import LockedExtension
from provision.lock.packages import CondaPackage, Wheel

FORMAT = 1


class PlatformLock(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """`glibc` is the oldest that its packages run on. `libraries` are the CUDA libraries that the toolkit presents."""

    stack: Stack
    glibc: str | None = None
    libraries: tuple[str, ...] = ()
    conda: tuple[CondaPackage, ...]
    wheels: tuple[Wheel, ...]


class Lock(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    format: int
    recipe_digest: str
    exclude_newer: str | None = None
    assumed: Assumptions = Assumptions()
    platforms: dict[str, PlatformLock]
    extensions: dict[str, tuple[LockedExtension, ...]] = {}  # for each platform that has any, in building order
