"""Checks of the user's Python and its torch."""

import os
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from provision.compat.stack import Stack, format_torch_variant
from provision.doctor.interpreter import PythonInfo, PythonInspection, TorchInfo
from provision.doctor.results import (
    CREATE_HINT,
    find_conflicts,
    format_exit_status,
    make_compatibility_check,
    make_explained_check,
    make_failed_check,
    make_passed_check,
    make_skipped_check,
)
from provision.doctor.toolkit import suggest_toolkit
from provision.doctor.tools import Tools
from provision.explain import get_generic_fix
from provision.utils.architectures import parse_architecture
from provision.utils.checks import Check
from provision.utils.elf import DeviceCode, format_device_codes
from provision.utils.versions import get_release_series

_REINSTALL_HINT = f"reinstall torch; {CREATE_HINT}"


def add_torch(stack: Stack, torch: TorchInfo) -> Stack:
    return replace(stack, torch=torch.release, torch_variant=format_torch_variant(torch.cuda) if torch.cuda else "cpu")


def check_python(inspection: PythonInspection, compiles: bool) -> Check:
    python = inspection.findings.python
    if not python:
        detail = f"{inspection.run.command[0]} {format_exit_status(inspection.run)}"
        return make_failed_check("python", detail, "name a working Python, 3.6 or later, with `--python`")
    detail = f"Python {python.version} at {python.executable}"
    if os.path.isfile(os.path.join(python.include, "Python.h")):
        return make_passed_check("python", detail)
    compatibility = make_failed_check if compiles and python.torch else make_passed_check
    fix = f"to build extensions, install `python{get_release_series(python.version)}-dev` or `-devel`; {CREATE_HINT}"
    return compatibility("python", f"{detail}, without `Python.h` in {python.include}", fix)


def check_torch(inspection: PythonInspection, platform: str) -> Check:
    findings = inspection.findings
    if not findings.python or not findings.python.torch:
        return make_skipped_check("torch", "this Python has no torch", "name another with `--python`")
    if findings.import_error:
        return make_explained_check("torch", "`import torch` fails", findings.import_error, _REINSTALL_HINT)
    if not findings.torch:
        return make_failed_check("torch", f"`import torch` {format_exit_status(inspection.run)}", _REINSTALL_HINT)
    detail = f"torch {findings.torch.version} at {findings.python.torch}"
    if not findings.torch.cuda:
        return make_failed_check(
            "torch", f"a CPU-only torch, built without CUDA: {detail}", get_generic_fix("cpu-only-torch")
        )
    stack = add_torch(Stack(platform=platform, packages=tuple(_list_bounded_packages(findings.python))), findings.torch)
    abi = "" if os.name == "nt" else f", {'C++11' if findings.torch.cxx11_abi else 'pre-C++11'} ABI"
    return make_compatibility_check(
        "torch", f"{detail}, built with CUDA {findings.torch.cuda}{abi}", find_conflicts(stack)
    )


def check_torch_toolkit(tools: Tools, stack: Stack, torch: TorchInfo) -> Check:
    """`stack` holds the toolkit and the host compiler, whose own conflicts are another check's."""
    known = {*find_conflicts(stack), *find_conflicts(add_torch(Stack(platform=stack.platform), torch))}
    conflicts = [conflict for conflict in find_conflicts(add_torch(stack, torch)) if conflict not in known]
    detail = f"nvcc {stack.cuda} for a torch built with CUDA {torch.cuda}"
    return make_compatibility_check(
        "torch and toolkit", detail, conflicts, suggest_toolkit(tools, add_torch(stack, torch))
    )


def check_torch_gpu(inspection: PythonInspection, torch: TorchInfo, gpus: Sequence[str], has_gpu: bool) -> Check:
    name, findings = "torch on GPU", inspection.findings
    names = ((parse_architecture(code), code.startswith("compute")) for code in torch.codes)
    codes = {DeviceCode(architecture=architecture, is_ptx=is_ptx) for architecture, is_ptx in names if architecture}
    code_description = f"it has code for {format_device_codes(codes)}" if codes else "it does not list its code"
    if codes and (missing := [gpu for gpu in gpus if not any(code.can_run_on(gpu) for code in codes)]):
        fix = f"`provision create --gpu {missing[0]}` chooses a torch that has"
        return make_failed_check(
            name, f"torch {torch.version} has no code for a GPU of architecture {missing[0]}: {code_description}", fix
        )
    if findings.compute_error:
        return make_explained_check(name, "torch cannot compute", findings.compute_error, _REINSTALL_HINT)
    if not has_gpu:
        return make_skipped_check(name, f"not run: no GPU is usable; {code_description}")
    if findings.computed is None:
        return make_failed_check(name, f"computing on the GPU {format_exit_status(inspection.run)}", _REINSTALL_HINT)
    return make_passed_check(
        name, f"right on {findings.computed} GPU{'s' * (findings.computed != 1)}; {code_description}"
    )


def _list_bounded_packages(python: PythonInfo) -> Iterator[str]:
    installed = python.find_distributions()
    return (f"{name}=={installed[name][0]}" for name in ("numpy", "setuptools") if name in installed)
