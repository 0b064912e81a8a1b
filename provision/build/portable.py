"""Turns a built wheel into a manylinux wheel that works outside a provision environment."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from email.parser import BytesParser
from email.policy import compat32
from pathlib import Path

from packaging.utils import canonicalize_name

from provision.build.archives import repack_wheel, unpack_wheel
from provision.build.cache import PROVENANCE_FILE
from provision.build.relocation import get_library_directories, get_tool_path, set_run_path
from provision.build.target import BuildTarget
from provision.compat.packages import load_package_rules
from provision.compat.stack import Stack, format_torch_variant
from provision.utils.elf import Binary, find_binaries
from provision.utils.errors import RefusedError
from provision.utils.platforms import PLATFORMS
from provision.utils.process import run_process
from provision.utils.versions import get_major_version, get_release_series, parse_version

DEFAULT_GLIBC = "2.28"
_TORCH_LIBRARIES = ("libtorch*", "libc10*", "libcaffe2*", "libshm.so")
_DRIVER_LIBRARIES = ("libcuda.so*", "libnvidia-*", "libnvcuvid.so*")


def format_local_version(stack: Stack) -> str:
    """`pt29cu128`, or `cu128` for a stack without torch."""
    torch = f"pt{get_release_series(stack.torch).replace('.', '')}" if stack.torch else ""
    return torch + (stack.torch_variant or format_torch_variant(get_release_series(stack.cuda or "")))


def make_portable_wheel(wheel: Path, stack: Stack, glibc: str, target: BuildTarget, work_directory: Path) -> Path:
    """Vendor all libraries except torch's and CUDA's, which become requirements. Return a path in `work_directory`."""
    unpacked = unpack_wheel(wheel, work_directory / "unpacked")
    (next(unpacked.glob("*.dist-info")) / PROVENANCE_FILE).unlink(missing_ok=True)  # it holds local paths
    if not (binaries := find_binaries(path for path in unpacked.rglob("*") if path.is_file())):
        return repack_wheel(unpacked, work_directory / wheel.name)
    if not any(binary.uses_torch for binary in binaries):
        stack = Stack(platform=stack.platform, cuda=stack.cuda)
    cuda_wheels = {library: name for library, name in _list_cuda_libraries() if _is_needed(library, binaries)}
    repaired = _run_auditwheel(repack_wheel(unpacked, work_directory / wheel.name), stack, glibc, target)
    unpacked = unpack_wheel(repaired, unpacked)
    major, requirements = get_major_version(stack.cuda or "0"), []
    directories = ["torch/lib"] if stack.torch else []
    for name in sorted(set(cuda_wheels.values())):
        has_suffix = major < 13 or name in ("nvidia-cudnn", "nvidia-nccl", "nvidia-nvshmem")
        directory = name.removeprefix("nvidia-").replace("-", "_") if has_suffix else f"cu{major}"
        directories.append(f"nvidia/{directory}/lib")
        # From CUDA 13 the names have no suffix, and the `cuda-toolkit` metapackage selects the release.
        extra = name.removeprefix("nvidia-").removeprefix("cuda-").replace("runtime", "cudart")
        requirement = f"{name}-cu{major}" if has_suffix else f"cuda-toolkit[{extra}]=={major}.*"
        requirements.append(
            requirement
            + f">={get_release_series(stack.cuda or '')}"
            * (name == "nvidia-cuda-runtime" and has_suffix and not stack.torch)
        )
    if stack.torch:
        requirements.append(f"torch=={get_release_series(stack.torch)}.*")
    for binary in find_binaries(path for path in unpacked.rglob("*") if path.is_file()):
        _set_portable_run_path(binary, unpacked, directories)
    name, version, tags = repaired.name.split("-", 2)
    local = ".".join(filter(None, (parse_version(version).local, format_local_version(stack))))
    version = f"{parse_version(version).public}+{local}"
    _update_metadata(unpacked, name, version, requirements)
    return repack_wheel(unpacked, work_directory / f"{name}-{version}-{tags}")


def _list_cuda_libraries() -> Iterator[tuple[str, str]]:
    """Yield each library's name, as for `-l`, and its wheel."""
    yield "cudart", "nvidia-cuda-runtime"
    for library in load_package_rules().library.values():
        yield from ((name, library.wheel) for name in library.link)


def _is_needed(library: str, binaries: Sequence[Binary]) -> bool:
    return any(name.startswith(f"lib{library}") for binary in binaries for name in binary.needed)


def _run_auditwheel(wheel: Path, stack: Stack, glibc: str, target: BuildTarget) -> Path:
    tag = f"manylinux_{glibc.replace('.', '_')}_{PLATFORMS[stack.platform or ''].machine}"
    excluded = (*_TORCH_LIBRARIES, *_DRIVER_LIBRARIES, *(f"lib{name}*" for name, _ in _list_cuda_libraries()))
    shutil.rmtree(output := wheel.with_name("repaired"), ignore_errors=True)
    search_path = os.pathsep.join(map(str, get_library_directories(target)))
    result = run_process(
        [
            *(sys.executable, "-m", "auditwheel", "repair", "--plat", tag, "--only-plat", "--ldpaths", search_path),
            *(f"--exclude={pattern}" for pattern in excluded),
            *("--wheel-dir", output, wheel),
        ],
        env={**os.environ, "PATH": get_tool_path()},
    )
    if not result.ok:
        message = f"`{wheel.name}` cannot become a {tag} wheel: {result.output.strip().splitlines()[-1][:400]}"
        raise RefusedError(message, "raise `glibc` under `[target]`, or link the library that is too new statically")
    return next(output.glob("*.whl"))


def _set_portable_run_path(binary: Binary, unpacked: Path, directories: Sequence[str]) -> None:
    """Keep the entries inside the wheel, and add `directories`, which are relative to site-packages."""
    inside = [
        entry
        for entry in binary.run_path
        if Path(os.path.normpath(re.sub(r"^\$\{?ORIGIN\}?", lambda _: str(binary.path.parent), entry))).is_relative_to(
            unpacked
        )
    ]
    added = (f"$ORIGIN/{os.path.relpath(unpacked / name, binary.path.parent)}" for name in directories)
    set_run_path(binary.path, list(dict.fromkeys((*inside, *added))))


def _update_metadata(unpacked: Path, name: str, version: str, requirements: Sequence[str]) -> None:
    for directory in (*unpacked.glob("*.dist-info"), *unpacked.glob("*.data")):
        directory.rename(directory.with_name(f"{name}-{version}{directory.suffix}"))
    path = unpacked / f"{name}-{version}.dist-info/METADATA"
    metadata = BytesParser(policy=compat32.clone(max_line_length=0)).parsebytes(path.read_bytes())
    metadata.replace_header("Version", version)
    declared = {canonicalize_name(line) for line in metadata.get_all("Requires-Dist", ())}
    for requirement in requirements:
        if canonicalize_name(requirement) not in declared:
            metadata["Requires-Dist"] = requirement
    path.write_bytes(metadata.as_bytes())
