"""Compiles the probes with the machine's own toolkit, and runs them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from provision.compat import properties
from provision.compat.packages import load_package_rules
from provision.compat.stack import Stack
from provision.doctor.components import get_include_directories
from provision.doctor.interpreter import PythonFindings
from provision.doctor.python import add_torch
from provision.doctor.results import CREATE_HINT, make_skipped_check
from provision.doctor.tools import Tools
from provision.host.machine import count_usable_cores
from provision.host.toolkits import InstalledToolkit
from provision.probes.catalog import TOOLKIT_PROBES, TORCH_PROBES, Probe, select_probes
from provision.probes.compile import Toolchain, TorchPaths
from provision.utils.architectures import sort_architectures
from provision.utils.checks import Check, Report
from provision.utils.versions import is_version_in_range

_DEFAULT_ARCHITECTURE = "8.0"
# With any of the others, `doctor` takes longer than torch's `collect_env`.
QUICK_PROBES = tuple(probe for probe in TOOLKIT_PROBES if probe.name not in ("Thrust", "CUB"))
# The libraries that torch's `ATen/cuda/CUDAContext.h` includes come first.
_HEADERS = {
    "cublas": "cublas_v2.h",
    "cusolver": "cusolverDn.h",
    "cusparse": "cusparse.h",
    "cufft": "cufft.h",
    "curand": "curand.h",
    "nvrtc": "nvrtc.h",
}
_TORCH_LIBRARIES = tuple(_HEADERS)[:3]


def make_toolchain(
    tools: Tools,
    toolkit: InstalledToolkit,
    stack: Stack,
    gpus: Sequence[str],
    environ: Mapping[str, str],
    timeout: float,
) -> Toolchain:
    codes = sort_architectures(
        filter(None, (properties.select_machine_code(gpu, stack) for gpu in gpus or [_DEFAULT_ARCHITECTURE]))
    )
    spare_cores = count_usable_cores() > len(QUICK_PROBES)  # nvcc can then read a file for the host and the GPU at once
    return Toolchain(
        stack=stack,
        architectures=codes or properties.get_target_architectures(stack)[-1:] or ("5.0",),
        cuda_home=toolkit.home,
        compiler=toolkit.nvcc,
        host_compiler=tools.compiler.path if tools.compiler else None,
        run_paths=tuple(str(directory) for directory in toolkit.libraries if directory.name != "stubs"),
        variables=_append_nvcc_flag(environ, "--threads=2")
        if spare_cores and is_version_in_range(toolkit.version, ">=11.5")
        else dict(environ),
        timeout=timeout,
    )


def add_torch_to_toolchain(toolchain: Toolchain, findings: PythonFindings) -> Toolchain:
    if not (findings.python and findings.python.torch and findings.torch and findings.torch.cuda):
        return toolchain
    python, variables = findings.python, dict(toolchain.variables)
    stack = replace(add_torch(toolchain.stack, findings.torch), python=python.version)
    if properties.get_cxx11_abi(stack) != findings.torch.cxx11_abi:  # a torch from conda or from source
        variables = _append_nvcc_flag(variables, f"-D_GLIBCXX_USE_CXX11_ABI={findings.torch.cxx11_abi:d}")
    torch = TorchPaths(
        python=Path(python.executable),
        python_include=Path(python.include),
        package=Path(findings.python.torch),
        flags=("-B",),
    )
    return replace(toolchain, stack=stack, torch=torch, variables=variables)


def select_doctor_probes(toolkit: InstalledToolkit, toolchain: Toolchain, deep: bool) -> tuple[Probe, ...]:
    libraries = [
        name
        for name in _list_installed_libraries(toolkit)
        if load_package_rules().library[name].when.matches_stack(toolchain.stack)
    ]
    return select_probes(toolchain.stack, libraries) if deep else QUICK_PROBES


def convert_probe_checks(report: Report) -> Iterator[Check]:
    """Omits the runner's GPU checks, since the driver checks are more detailed."""
    for check in report.checks:
        if check.code in ("gpu-not-targeted", "gpu-unusable"):
            continue
        fix = check.fix or (f"repair what the checks above name; {CREATE_HINT}" if check.status == "failed" else None)
        if check.code == "execution-denied":
            fix = "the temporary directory does not let programs run: point `TMPDIR` at one that does"
        yield replace(check, name=f"probe {check.name}", fix=fix)


def report_skipped_probes(toolkit: InstalledToolkit, has_torch: bool, deep: bool) -> Iterator[Check]:
    installed = _list_installed_libraries(toolkit)
    if not deep:
        slow = [
            probe.name for probe in (*TOOLKIT_PROBES, *(TORCH_PROBES if has_torch else ())) if probe not in QUICK_PROBES
        ]
        yield make_skipped_check("slow probes", f"not compiled: {', '.join([*slow, *installed])}", "add `--deep`")
    if has_torch and (missing := [_HEADERS[name] for name in _TORCH_LIBRARIES if name not in installed]):
        detail = f"the toolkit lacks {', '.join(missing)}: an extension that includes `CUDAContext.h` will not compile"
        yield make_skipped_check(
            "torch's headers", detail, f"install the development packages of those libraries; {CREATE_HINT}"
        )


def _list_installed_libraries(toolkit: InstalledToolkit) -> list[str]:
    directories = get_include_directories(toolkit)
    return [
        name
        for name, header in _HEADERS.items()
        if any(os.path.isfile(directory / header) for directory in directories)
    ]


def _append_nvcc_flag(variables: Mapping[str, str], flag: str) -> dict[str, str]:
    return {**variables, "NVCC_APPEND_FLAGS": f"{variables.get('NVCC_APPEND_FLAGS', '')} {flag}"}
