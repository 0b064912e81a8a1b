"""The host compilers of this machine."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from provision.utils import process

_DRIVER_NAME = re.compile(r"(?:[\w-]+-linux-gnu-)?(?:g|clang)\+\+(?:-\d+)?|cl\.exe")
_RED_HAT_TOOLSETS = "opt/rh/*/root/usr/bin/g++"


class InstalledCompiler(msgspec.Struct, frozen=True, kw_only=True):
    """`sysroot` is the glibc whose headers it sees, which for conda's compilers is not the machine's."""

    path: Path
    family: str
    version: str
    sysroot: str | None

    @property
    def installation(self) -> tuple[str, str, str | None]:
        """The same for `gcc`, `g++` and `c++` of one compiler."""
        return self.family, self.version, self.sysroot

    def __str__(self) -> str:
        return f"{self.family} {self.version} at {self.path}"


def split_search_path(environ: Mapping[str, str], variable: str = "PATH") -> list[Path]:
    return [Path(entry) for entry in environ.get(variable, "").split(os.pathsep) if entry]


def find_compiler_candidates(environ: Mapping[str, str]) -> list[Path]:
    """Every C++ compiler on `PATH` or in a Red Hat toolset, once each."""
    paths_by_target: dict[str, Path] = {}
    for path in (*_find_on_path(environ), *sorted(Path("/").glob(_RED_HAT_TOOLSETS))):
        paths_by_target.setdefault(os.path.realpath(path), path)
    return [path for path in paths_by_target.values() if os.access(path, os.X_OK)]


def identify_compiler(
    path: Path, environ: Mapping[str, str], timeout: float
) -> InstalledCompiler | process.ProcessResult:
    """Query the compiler's preprocessor, since names and banners vary. On failure, return the failed process."""
    if path.stem.lower() == "cl":
        version_result = process.run_process([path], env=environ, timeout=timeout)
        banner = re.search(r"\b(19\.\d\d)\.\d{5}", version_result.output)  # in any language
        return (
            InstalledCompiler(path=path, family="msvc", version=banner[1], sysroot=None) if banner else version_result
        )
    version_result = process.run_process(
        [path, "-x", "c++", "-E", "-dM", "-include", "limits.h", os.devnull], env=environ, timeout=timeout
    )
    macros = dict(re.findall(r"^#define (__\w+) (\d+)$", version_result.output, re.MULTILINE))

    def join_macros(*names: str) -> str | None:
        return ".".join(macros[name] for name in names) if macros.keys() >= set(names) else None

    clang = join_macros("__clang_major__", "__clang_minor__", "__clang_patchlevel__")
    version = clang or join_macros("__GNUC__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__")
    if not version_result.ok or not version:
        return version_result
    sysroot = join_macros("__GLIBC__", "__GLIBC_MINOR__")
    return InstalledCompiler(path=path, family="clang" if clang else "gcc", version=version, sysroot=sysroot)


def _find_on_path(environ: Mapping[str, str]) -> Iterator[Path]:
    for directory in split_search_path(environ):
        # Shorter names first, so that `g++` represents its links.
        with suppress(OSError):
            names = sorted(filter(_DRIVER_NAME.fullmatch, os.listdir(directory)), key=lambda name: (len(name), name))
            yield from (directory / name for name in names)
