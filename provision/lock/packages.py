"""Exact packages, as a lock names them. The patterns keep a hand-edited lock from reaching a path or a command line."""

from typing import Annotated

import msgspec

Name = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.+!-]*\Z")]
ChannelName = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*(/\w[\w.-]*)*\Z")]
CondaFile = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.+!-]*-[\w.+!]+-[\w.+=]+\.(conda|tar\.bz2)\Z")]
WheelFile = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.]*(-[\w.+!]+){4,5}\.whl\Z")]
Sha256 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Md5 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]

LINKS = "_links"  # as a wheel's `index`: the recipe gives its URL, its path or its page


class CondaPackage(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Records in the nvidia channel's labels have no sha256. `depends` determines the owner of a shared path."""

    file: CondaFile
    channel: ChannelName
    subdir: Name
    sha256: Sha256 | None = None
    md5: Md5 | None = None
    size: int | None = None
    noarch_python: bool = False
    site_packages: str | None = None
    depends: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not (self.sha256 or self.md5):
            raise ValueError(f"`{self.file}` has no hash")

    @property
    def stem(self) -> str:
        return self.file.removesuffix(".conda").removesuffix(".tar.bz2")

    @property
    def name(self) -> str:
        return self.stem.rsplit("-", 2)[0]

    @property
    def version(self) -> str:
        return self.stem.rsplit("-", 2)[1]

    @property
    def build(self) -> str:
        return self.stem.rsplit("-", 2)[2]


class Wheel(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """`index` is `pypi`, a name like `pytorch-cu118`, one from the recipe's `indexes`, or `LINKS`."""

    name: Name
    version: Name
    index: Name
    file: WheelFile
    sha256: Sha256
    size: int | None = None


SdistFile = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.+!-]*\.(tar\.gz|tgz|tar\.bz2|tar\.xz|zip)\Z")]


class Sdist(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    index: Name
    file: SdistFile
    sha256: Sha256
