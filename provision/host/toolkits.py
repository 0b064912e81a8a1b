"""The CUDA toolkits of this machine."""

import os
import re
import shutil
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import msgspec

from provision.host.compilers import split_search_path
from provision.utils import process

NVCC = "nvcc.exe" if os.name == "nt" else "nvcc"
HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
DEFAULT_HOME = Path("/usr/local/cuda")
_STANDARD_HOMES = (
    "usr/local/cuda*",
    "opt/cuda*",
    "opt/nvidia/hpc_sdk/*/*/cuda/*",
    "Program Files/NVIDIA GPU Computing Toolkit/CUDA/*",
)


class InstalledToolkit(msgspec.Struct, frozen=True, kw_only=True):
    """The toolkit as its nvcc reports it. `home` is the real location, behind any wrapper script."""

    nvcc: Path
    version: str
    described: bool  # without it, the rest is a guess
    home: Path
    includes: tuple[Path, ...]
    libraries: tuple[Path, ...]
    ptxas: Path | None
    host_compiler: Path | None  # the one that it runs when a build names none

    def __str__(self) -> str:
        return f"CUDA {self.version} at {self.home}"


def find_nvcc_on_path(environ: Mapping[str, str]) -> Path | None:
    nvcc_path = shutil.which(NVCC, path=environ.get("PATH", ""))
    return Path(nvcc_path) if nvcc_path else None


def find_nvcc_candidates(environ: Mapping[str, str]) -> list[Path]:
    """Every nvcc that a variable names, on `PATH`, or where installers put one."""
    homes = [Path(environ[name]) for name in (*HOME_VARIABLES, "CONDA_PREFIX") if environ.get(name)]
    standard_homes = [home for pattern in _STANDARD_HOMES for home in sorted(Path("/").glob(pattern))]
    directories = [
        *(home / "bin" for home in homes),
        *split_search_path(environ),
        *(home / "bin" for home in standard_homes),
    ]
    paths = [*split_search_path(environ, "CUDACXX"), *(directory / NVCC for directory in directories)]
    return [path for path in dict.fromkeys(paths) if path.stem == "nvcc" and os.access(path, os.X_OK)]


def identify_toolkit(
    nvcc: Path, environ: Mapping[str, str], timeout: float
) -> InstalledToolkit | process.ProcessResult:
    """Query nvcc. On failure, return the failed process."""
    version = query_tool_version(nvcc, environ, timeout)
    if isinstance(version, process.ProcessResult):
        return version
    # A dry run prints the expanded nvcc.profile, but only if a host compiler responds.
    for flags in ([], *(["-ccbin", environ[name]] for name in ("CC", "CUDAHOSTCXX") if environ.get(name))):
        plan = process.run_process(
            [nvcc, "-dryrun", *flags, "-E", "-x", "cu", os.devnull], env=environ, timeout=timeout
        )
        if settings := dict(re.findall(r"^#\$ (\w+)=(.*)$", plan.output, re.MULTILINE)):
            break
    its_path = settings.get("PATH", environ.get("PATH", ""))
    ptxas = shutil.which("ptxas", path=its_path)
    preprocessor = re.search(r'^#\$ ((?:"[^"]*"|[^\s"=])+) .*-E\b', plan.output, re.MULTILINE)
    compiler = shutil.which(preprocessor[1].replace('"', ""), path=its_path) if preprocessor else None
    return InstalledToolkit(
        nvcc=nvcc,
        version=version,
        described=bool(settings),
        home=Path(os.path.realpath(settings.get("_HERE_", nvcc.parent))).parent,
        includes=parse_flag_directories(
            f"{settings.get('INCLUDES')} {settings.get('SYSTEM_INCLUDES')}", "-I", "-isystem"
        ),
        libraries=parse_flag_directories(settings.get("LIBRARIES", ""), "-L", "/LIBPATH:"),
        ptxas=Path(ptxas) if ptxas else None,
        host_compiler=Path(compiler) if compiler else None,
    )


def query_tool_version(tool: Path, environ: Mapping[str, str], timeout: float) -> str | process.ProcessResult:
    """The version of nvcc or ptxas, such as `12.8.93`."""
    version_result = process.run_process([tool, "--version"], env=environ, timeout=timeout)
    match = re.search(r"release [\d.]+, V(\d+\.\d+\.\d+)", version_result.output)
    return match[1] if match and version_result.ok else version_result


def parse_flag_directories(flags: str, *options: str) -> tuple[Path, ...]:
    """The directories that `options` name, as in `-I/a`, `"-I/a b"` or `-isystem /a`."""
    argv = [argument.replace('"', "") for argument in re.findall(r'(?:"[^"]*"|[^\s"])+', flags)]
    paths = (
        argument.removeprefix(option).removeprefix("=") or following
        for argument, following in pairwise([*argv, ""])
        for option in options
        if argument.startswith(option)
    )
    return tuple(Path(os.path.normpath(path)) for path in paths if path)
