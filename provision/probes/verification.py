"""Verifying an environment. Compiled probes are cached, and shared between environments; running them never is."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from provision import __version__
from provision.environment.model import Environment
from provision.host.machine import detect_machine
from provision.probes.catalog import SOURCE_DIRECTORY, TOOLKIT_PROBES, Probe, select_probes
from provision.probes.compile import (
    CompiledProbe,
    Toolchain,
    TorchPaths,
    compile_probes,
    get_output_path,
    get_probe_architectures,
)
from provision.probes.frameworks import check_frameworks
from provision.probes.report import run_probes, write_bundle
from provision.utils.cache_paths import get_cache_path
from provision.utils.checks import Check, Report, has_no_failures
from provision.utils.events import Listener
from provision.utils.files import compute_digest, hash_file, replace_atomically
from provision.utils.threads import open_thread_pool

_BACKGROUND_NICENESS = 10  # the wheels' download takes longer, and leaves a fifth of two cores idle


def make_toolchain(environment: Environment, variables: Mapping[str, str]) -> Toolchain:
    prefix, stack = environment.prefix, environment.stack
    include = prefix / "include" / ("" if environment.on_windows else environment.site_packages.parent.name)
    torch = TorchPaths(python=environment.python, python_include=include, package=environment.site_packages / "torch")
    return Toolchain(
        stack=stack,
        architectures=environment.architectures,
        cuda_home=environment.cuda_home,
        compiler=Path(variables["CUDACXX"]),
        host_compiler=None if environment.on_windows else Path(variables["CXX"]),
        # Relative to `get_probe_directory`, so that a cached probe works in any environment.
        run_paths=("$ORIGIN/../../cuda/lib64", "$ORIGIN/../../lib"),
        portable=True,
        torch=torch if stack.torch else None,
        variables=dict(variables),
    )


def get_probe_directory(environment: Environment) -> Path:
    return environment.state_directory / "probes"


def precompile_probes(environment: Environment, variables: Mapping[str, str], listener: Listener) -> None:
    """Fill the cache with the probes that need no wheel. clang's own headers need cuRAND's, which may be in one."""
    if environment.stack.cuda_compiler:
        return

    def compile_in_background() -> None:
        if sys.platform == "linux":  # where a priority belongs to one thread, and to what that starts
            with suppress(OSError):
                os.nice(_BACKGROUND_NICENESS)
        toolchain = make_toolchain(environment, variables)
        _compile_with_cache(TOOLKIT_PROBES, environment, toolchain, get_probe_directory(environment), listener)

    with open_thread_pool(1) as worker:
        worker.submit(compile_in_background).result()


def verify_probes(
    environment: Environment,
    checks: Sequence[Check],
    listener: Listener,
    *,
    directory: Path | None = None,
    bundle: Path | None = None,
) -> Report:
    """`checks` are the earlier checks. If one failed, the cache is bypassed, since the toolchain may be damaged."""
    probes = select_probes(environment.stack, environment.locked.libraries)
    toolchain, directory = (
        make_toolchain(environment, environment.get_variables()),
        directory or get_probe_directory(environment),
    )
    if has_no_failures(checks) and directory == get_probe_directory(environment):
        compiled = _compile_with_cache(probes, environment, toolchain, directory, listener)
    else:
        compiled = compile_probes(probes, toolchain, directory, listener)
    if bundle:
        write_bundle(compiled, toolchain, [check for check in checks if check.status == "failed"], bundle)
    report = run_probes(compiled, toolchain, gpus_present=bool(detect_machine().gpus))
    names = [package.name for package in environment.locked.wheels]
    frameworks = tuple(check_frameworks(environment.python, names, toolchain.variables, has_gpu=report.ran_on_gpu))
    checks = (*checks, *report.checks, *frameworks)
    return Report(ok=report.ok and has_no_failures(checks), ran_on_gpu=report.ran_on_gpu, checks=checks)


def _compile_with_cache(
    probes: Sequence[Probe], environment: Environment, toolchain: Toolchain, directory: Path, listener: Listener
) -> list[CompiledProbe]:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    compiled_probes, entries = {}, _get_cache_entries(probes, environment, toolchain)
    for probe, entry in entries.items():
        # A cached file is named by its digest, so a modified one is rejected.
        for cached in entry.glob("[0-9a-f]*"):
            with suppress(FileNotFoundError):
                path = Path(shutil.copy(cached, get_output_path(probe, toolchain, directory)))
                if hash_file(path) == cached.name:
                    compiled_probes[probe] = CompiledProbe(probe=probe, path=path)
    for compiled_probe in compile_probes(
        [probe for probe in probes if probe not in compiled_probes], toolchain, directory, listener
    ):
        compiled_probes[compiled_probe.probe] = compiled_probe
        if not compiled_probe.failure:
            with (
                suppress(OSError),
                replace_atomically(entries[compiled_probe.probe] / hash_file(compiled_probe.path)) as temporary,
            ):
                shutil.copy(compiled_probe.path, temporary)
    return [compiled_probes[probe] for probe in probes]


def _get_cache_entries(probes: Sequence[Probe], environment: Environment, toolchain: Toolchain) -> dict[Probe, Path]:
    locked = environment.locked
    wheels = [wheel.sha256 for wheel in locked.wheels if wheel.name == "torch" or wheel.name.startswith("nvidia-")]
    shared = [hash_file(path) for path in (SOURCE_DIRECTORY / "probe.h", Path(__file__).with_name("compile.py"))]
    conda = [package.sha256 or package.md5 for package in locked.conda]
    msvc = os.path.basename(os.path.normpath(toolchain.variables.get("VCTOOLSINSTALLDIR", "")))
    stack = compute_digest([__version__, locked.stack, conda, wheels, get_probe_architectures(toolchain), shared, msvc])
    return {probe: get_cache_path("probes") / compute_digest([stack, hash_file(probe.source)])[:32] for probe in probes}
