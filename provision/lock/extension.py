"""An extension as a lock pins it. Its URL or path stays in the recipe."""

from typing import Annotated

import msgspec

from provision.lock.packages import Name, Sdist, Wheel

Commit = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{40}\Z")]


class LockedExtension(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """With no `sdist`, `wheel` or `commit`, its source is a path. `version` is None where only a build would tell.

    `origin` is a digest of the URL and revision that `commit` was found from. The requirements are those that
    hold on its platform; the lock's wheels and other extensions satisfy them.
    """

    name: Name
    listed_as: Name | None = None  # where the recipe's name for it is not the project's own
    version: Name | None = None
    sdist: Sdist | None = None
    wheel: Wheel | None = None  # the maker's prebuilt one
    commit: Commit | None = None
    origin: str | None = None
    requires: tuple[str, ...] = ()
    build_requires: tuple[str, ...] = ()
    implicit: bool = False  # a dependency that has only an sdist, which the recipe does not list

    @property
    def entry(self) -> str:
        """Its key under `[extensions]`."""
        return self.listed_as or self.name
