"""Runs the inspections concurrently and orders their checks."""

import os
import platform
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from provision.compat.stack import Stack
from provision.doctor import probes
from provision.doctor.components import check_components
from provision.doctor.driver import Driver, check_driver, query_cuda, query_nvml
from provision.doctor.extensions import check_extensions
from provision.doctor.interpreter import PythonFindings, PythonInspection, find_python, inspect_python
from provision.doctor.libraries import check_libraries
from provision.doctor.python import check_python, check_torch, check_torch_gpu, check_torch_toolkit
from provision.doctor.report import Diagnosis, InstalledComponent
from provision.doctor.results import make_skipped_check
from provision.doctor.system import check_system
from provision.doctor.toolkit import (
    add_compiler,
    check_cuda_home,
    check_driver_support,
    check_gpu_support,
    check_host_compiler,
    check_toolkit,
)
from provision.doctor.tools import Tools, find_tools
from provision.host.machine import Machine
from provision.probes.compile import compile_probes
from provision.probes.frameworks import check_frameworks
from provision.probes.report import run_probes
from provision.recipe.parse import parse_gpus
from provision.utils.architectures import sort_architectures
from provision.utils.checks import Check, has_no_failures
from provision.utils.errors import InputError
from provision.utils.events import Listener, ignore_event, report_step
from provision.utils.threads import open_thread_pool

TIMEOUT = 20
# Multiples of the tool timeout.
_CUDA_TIMEOUT_FACTOR, _IMPORT_TIMEOUT_FACTOR, _COMPILE_TIMEOUT_FACTOR = 3, 5, 15
_MAX_TIMEOUT = 3600


def doctor(
    python: str | Path | None = None,
    gpus: Sequence[str] = (),
    deep: bool = False,
    listener: Listener = ignore_event,
    timeout: float = TIMEOUT,
) -> Diagnosis:
    """Examine this machine, and change nothing on it.

    `gpus` are architectures to check against besides this machine's. `deep` adds the probes that are slow to
    compile. A tool that does not answer within `timeout` seconds counts as hanging.
    """
    interpreter, named = find_python(python, os.environ), parse_gpus(gpus)
    if not 0 < timeout <= _MAX_TIMEOUT:
        raise InputError(f"a timeout of {timeout:g} s is out of range", f"give more than 0, up to {_MAX_TIMEOUT}")
    with tempfile.TemporaryDirectory(prefix="provision-doctor-") as directory, open_thread_pool(4) as workers:
        temp_directory = Path(directory)
        environ = {**os.environ, **_get_isolation_variables(temp_directory)}
        with report_step(listener, "Examining this machine"):
            nvml = workers.submit(query_nvml, environ, timeout)
            cuda = workers.submit(query_cuda, environ, timeout * _CUDA_TIMEOUT_FACTOR)
            import_timeout = timeout * _IMPORT_TIMEOUT_FACTOR
            inspection_future = workers.submit(
                inspect_python, interpreter, lambda: bool(cuda.result().gpus), temp_directory, environ, import_timeout
            )
            tools, machine = find_tools(environ, timeout), nvml.result()
        stack = Stack(platform=machine.platform, cuda=tools.toolkit.version if tools.toolkit else None)
        # NVML responds before CUDA initializes, so compilation need not wait.
        targets = (*named, *(machine.architectures or (gpu.architecture for gpu in cuda.result().gpus)))
        ran = _run_probe_checks(
            tools,
            stack,
            targets,
            cuda,
            inspection_future,
            deep,
            temp_directory,
            environ,
            timeout * _COMPILE_TIMEOUT_FACTOR,
            listener,
        )
        with report_step(listener, "Trying torch and its extensions"):
            driver, findings = cuda.result(), inspection_future.result()
        architectures = sort_architectures(
            [*named, *([gpu.architecture for gpu in driver.gpus] or machine.architectures)]
        )
        checks = (
            *check_system(machine, stack.cuda),
            *check_driver(machine, driver, environ),
            *_run_toolkit_checks(tools, stack, machine, driver, findings.findings, architectures, environ, timeout),
            *_run_python_checks(tools, stack, findings, machine, driver, architectures, environ),
            *ran,
            *_run_framework_checks(findings.findings, driver, environ, import_timeout),
        )
    return _make_diagnosis(checks, machine, driver, tools, findings.findings)


def _get_isolation_variables(temp_directory: Path) -> dict[str, str]:
    """The driver, Python and compiler launchers would each fill a cache."""
    flags = dict.fromkeys(("CUDA_CACHE_DISABLE", "PYTHONDONTWRITEBYTECODE", "CCACHE_DISABLE"), "1")
    return flags | dict.fromkeys(("TMPDIR", "TEMP", "TMP", "CUDA_CACHE_PATH"), str(temp_directory))


def _run_probe_checks(
    tools: Tools,
    stack: Stack,
    gpus: Sequence[str],
    cuda: Future[Driver],
    inspection_future: Future[PythonInspection],
    deep: bool,
    temp_directory: Path,
    environ: Mapping[str, str],
    timeout: float,
    listener: Listener,
) -> list[Check]:
    if not tools.toolkit or not tools.compiler:
        return [
            make_skipped_check(
                "probes", f"not compiled: there is no working {'host compiler' if tools.toolkit else 'nvcc'}"
            )
        ]
    toolchain = probes.make_toolchain(tools, tools.toolkit, add_compiler(stack, tools.compiler), gpus, environ, timeout)
    if deep:
        toolchain = probes.add_torch_to_toolchain(toolchain, inspection_future.result().findings)
    compiled = compile_probes(
        probes.select_doctor_probes(tools.toolkit, toolchain, deep), toolchain, temp_directory / "probes", listener
    )
    if any(gpu.exclusive for gpu in cuda.result().gpus):
        inspection_future.result()
    report = run_probes(compiled, toolchain)
    torch = inspection_future.result().findings.torch
    return [
        *probes.convert_probe_checks(report),
        *probes.report_skipped_probes(tools.toolkit, bool(torch and torch.cuda), deep),
    ]


def _run_toolkit_checks(
    tools: Tools,
    stack: Stack,
    machine: Machine,
    driver: Driver,
    findings: PythonFindings,
    gpus: Sequence[str],
    environ: Mapping[str, str],
    timeout: float,
) -> Iterator[Check]:
    yield check_toolkit(tools)
    yield check_cuda_home(tools, bool(findings.torch), environ)
    yield check_host_compiler(tools, stack)
    if tools.toolkit:
        prefixes = [environ.get("CONDA_PREFIX"), findings.python and findings.python.prefix]
        # A system's own Python has `/usr` for its prefix, whose headers come last.
        conda = [
            Path(prefix)
            for prefix in prefixes
            if prefix and (prefix == prefixes[0] or os.path.isdir(f"{prefix}/conda-meta"))
        ]
        yield check_components(tools.toolkit, conda, environ, timeout)
        yield check_driver_support("toolkit and driver", tools.toolkit.version, machine, driver)
        yield check_gpu_support(tools, stack, gpus)


def _run_python_checks(
    tools: Tools,
    stack: Stack,
    inspection: PythonInspection,
    machine: Machine,
    driver: Driver,
    gpus: Sequence[str],
    environ: Mapping[str, str],
) -> Iterator[Check]:
    yield check_python(inspection, compiles=bool(stack.cuda))
    yield check_torch(inspection, machine.platform)
    if (torch := inspection.findings.torch) and torch.cuda:
        if stack.cuda:
            yield check_torch_toolkit(tools, add_compiler(stack, tools.compiler), torch)
        yield check_driver_support("torch and driver", torch.cuda, machine, driver)
        yield check_torch_gpu(inspection, torch, gpus, bool(driver.gpus))
    yield check_libraries(inspection.findings, environ)
    yield from check_extensions(inspection, gpus)


def _run_framework_checks(
    findings: PythonFindings, driver: Driver, environ: Mapping[str, str], timeout: float
) -> Iterator[Check]:
    if python := findings.python:
        has_gpu = bool(driver.gpus) and not driver.gpus[0].failure
        yield from check_frameworks(
            python.executable, python.find_distributions(), environ, has_gpu=has_gpu, timeout=timeout
        )


def _make_diagnosis(
    checks: tuple[Check, ...], machine: Machine, driver: Driver, tools: Tools, findings: PythonFindings
) -> Diagnosis:
    selected_toolkit, selected_compiler = tools.toolkit, tools.compiler
    python, torch = findings.python, findings.torch
    return Diagnosis(
        ok=has_no_failures(checks),
        ran_on_gpu=any(not gpu.failure for gpu in driver.gpus),
        checks=checks,
        host=platform.node(),
        machine=machine,
        toolkits=tuple(
            InstalledComponent(
                name="cuda",
                version=toolkit.version,
                path=str(toolkit.home),
                used=bool(selected_toolkit and toolkit.home == selected_toolkit.home),
            )
            for toolkit in tools.working_toolkits
        ),
        compilers=tuple(
            InstalledComponent(
                name=compiler.family,
                version=compiler.version,
                path=str(compiler.path),
                used=bool(selected_compiler and compiler.installation == selected_compiler.installation),
            )
            for compiler in tools.working_compilers
        ),
        python=InstalledComponent(name="python", version=python.version, path=python.executable) if python else None,
        torch=InstalledComponent(name="torch", version=torch.version, path=python.torch or "")
        if python and torch
        else None,
    )
