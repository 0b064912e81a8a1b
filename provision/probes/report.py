"""Running compiled probes for a report, here or from a bundle on another machine."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from provision.compat import rules
from provision.host.scripts import run_script
from provision.probes.compile import CompiledProbe, Toolchain, get_probe_architectures
from provision.standalone import probe_runner
from provision.utils import process
from provision.utils.architectures import can_run_on
from provision.utils.checks import Check, Report
from provision.utils.errors import InputError
from provision.utils.files import write_atomically
from provision.utils.versions import get_release_series

BUNDLE_RUNNER = "run.py"


def run_probes(compiled: Sequence[CompiledProbe], toolchain: Toolchain, *, gpus_present: bool = False) -> Report:
    """All probes must be in one directory. With `gpus_present`, it is a failure if CUDA finds no GPU."""
    directory = compiled[0].path.parent
    python = toolchain.torch and [str(toolchain.torch.python), *toolchain.torch.flags]
    _write_manifest(compiled, toolchain, directory, python=python, gpus_present=gpus_present)
    # In a subprocess, since a faulty driver can hang or crash the process that loads it.
    script, request = Path(probe_runner.__file__), {"directory": directory}
    script_result = run_script(
        [sys.executable, "-I", "-S"], script, request, env=toolchain.variables, timeout=toolchain.timeout
    )
    result, report = script_result.process, script_result.records.get("report")
    if report is None:
        outcome = "hung" if result.timed_out else f"crashed: {result.output.strip()[-200:] or result.status}"
        check = Check(name="gpu", status="failed", detail=f"running the probes {outcome}", fix="check `nvidia-smi`")
        return Report(ok=False, ran_on_gpu=False, checks=(check,))
    for failed in report["checks"]:
        if "output" in failed:
            failed["fix"] = _suggest_fix(failed.pop("output"))
    return msgspec.convert(report, Report)


def check_bundle_directory(directory: Path) -> None:
    if directory.exists() and not (directory.is_dir() and (not os.listdir(directory) or _is_bundle(directory))):
        raise InputError(f"`{directory}` exists, and is not a bundle", "name a new or empty directory")


def write_bundle(
    compiled: Sequence[CompiledProbe], toolchain: Toolchain, checks: Sequence[Check], directory: Path
) -> None:
    """`checks` are those that were made here, and go into the bundle's report."""
    directory.mkdir(parents=True, exist_ok=True)
    _write_manifest(compiled, toolchain, directory, carried=True, checks=checks)
    shutil.copyfile(probe_runner.__file__, directory / BUNDLE_RUNNER)
    (directory / BUNDLE_RUNNER).chmod(0o755)
    for compiled_probe in compiled:
        if not compiled_probe.failure:
            shutil.copy(compiled_probe.path, directory)


def _is_bundle(directory: Path) -> bool:
    return (directory / probe_runner.MANIFEST).is_file() and b'"runs_on":' in (
        directory / probe_runner.MANIFEST
    ).read_bytes()


def _write_manifest(
    compiled: Sequence[CompiledProbe], toolchain: Toolchain, directory: Path, **extra_fields: Any
) -> None:
    """`runs_on` lists every architecture that the probes' code serves, so that the runner needs no rules."""
    stack, codes, probes = toolchain.stack, get_probe_architectures(toolchain), []
    for compiled_probe in compiled:
        probe: dict[str, Any] = {"name": compiled_probe.probe.name, "file": compiled_probe.path.name}
        if compiled_probe.failure:
            probe["failure"] = (
                _format_compile_error(compiled_probe.failure),
                _suggest_fix(compiled_probe.failure.output),
            )
        elif script := compiled_probe.probe.script:
            needs = {"torch": f"{stack.torch} {stack.torch_cuda}"} if compiled_probe.probe.link else {}
            probe |= {"script": script.name, "needs": needs or {"python": get_release_series(stack.python or "0")}}
            shutil.copyfile(script, directory / script.name)
        probes.append(probe)
    majors = {name.partition(".")[0] for name in (*rules.load_gpus().architectures, *codes)}
    gpus = [f"{major}.{minor}" for major in sorted(majors) for minor in range(10)]
    manifest = {
        "architectures": toolchain.architectures,
        "runs_on": [gpu for gpu in gpus if any(can_run_on(code, gpu) for code in codes)],
        "probes": probes,
    }
    write_atomically(directory / probe_runner.MANIFEST, msgspec.json.encode(manifest | extra_fields))


def _format_compile_error(failure: process.ProcessResult) -> str:
    lines = [line.strip() for line in failure.output.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"error|fatal|cannot|undefined reference", line)]
    first = "the compiler hung" if failure.timed_out else next(iter(errors or lines), f"status {failure.status}")
    return f"it does not compile: {first[:400]}"


def _suggest_fix(output: str) -> str | None:
    from provision.explain import explain_text, get_generic_fix

    if "PROVISION_MIXED_TOOLKIT" in output:  # the code of the probes' `#error` directives
        return get_generic_fix("mixed-toolkit-components")
    return next((f"{cause.message.rstrip('.')}: {cause.fix}" for cause in explain_text(output)), None)
