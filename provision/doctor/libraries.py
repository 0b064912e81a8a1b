"""Detects CUDA libraries on `LD_LIBRARY_PATH` that shadow those in torch's wheels."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from provision.doctor.interpreter import PythonFindings, PythonInfo
from provision.doctor.results import format_path_removal, make_failed_check, make_passed_check, make_skipped_check
from provision.environment.records import list_wheel_files
from provision.host.compilers import split_search_path
from provision.utils.checks import Check
from provision.utils.versions import parse_version

CHECK_NAME = "libraries"
_LIBRARY = re.compile(r"lib(?:cu|nv|nccl|torch|c10)[\w-]*\.so[.\d]*")


def check_libraries(findings: PythonFindings, environ: Mapping[str, str]) -> Check:
    if not findings.python or not findings.python.torch or os.name == "nt":
        return make_skipped_check(CHECK_NAME, "there is no torch whose libraries `LD_LIBRARY_PATH` could shadow")
    harmful, harmless, directories = [], [], []
    for bundled_library, release in _list_torch_libraries(findings.python):
        directory = next(
            (
                entry
                for entry in split_search_path(environ, "LD_LIBRARY_PATH")
                if os.path.isfile(entry / bundled_library.name)
            ),
            None,
        )
        if not directory or (other := os.path.realpath(directory / bundled_library.name)) == os.path.realpath(
            bundled_library
        ):
            continue
        # Run paths determine precedence, which cannot be observed once the import has failed.
        if findings.torch and other not in findings.mapped:
            continue
        line = (
            f"{other} is loaded in place of {bundled_library}"
            if findings.torch
            else f"{other} shadows {bundled_library}"
        )
        if _is_compatible_replacement(Path(other), bundled_library, release):
            harmless.append(f"{line}, and is no older")
        else:
            harmful.append(line + (f" ({release})" if release else ""))
            directories.append(directory)
    if harmful:
        detail = "\n".join(["`LD_LIBRARY_PATH` shadows torch's libraries with those of another release", *harmful])
        return make_failed_check(
            CHECK_NAME, detail, format_path_removal("LD_LIBRARY_PATH", environ["LD_LIBRARY_PATH"], directories)
        )
    return make_passed_check(CHECK_NAME, "\n".join(harmless) or "`LD_LIBRARY_PATH` shadows none of torch's")


def _list_torch_libraries(python: PythonInfo) -> Iterator[tuple[Path, str | None]]:
    """Each with the version of NVIDIA's wheel, which is also the library's."""
    for name, (release, directory) in python.find_distributions().items():
        if name.startswith("nvidia-"):
            paths = (Path(file.path) for file in list_wheel_files(directory) or ())
            yield from ((path, release) for path in paths if _LIBRARY.fullmatch(path.name))
    yield from ((path, None) for path in sorted(Path(python.torch or "", "lib").glob("lib[cnt]*.so*")))


def _is_compatible_replacement(other: Path, bundled_library: Path, release: str | None) -> bool:
    """NVIDIA's libraries are backward compatible within a major version."""
    if release and (stated := re.search(r"\.so\.(\d+(?:\.\d+){2,3})$", other.name)):
        numbers = parse_version(stated[1]).release
        return numbers >= parse_version(release).release[: len(numbers)]
    return bundled_library.is_file() and other.stat().st_size == bundled_library.stat().st_size
