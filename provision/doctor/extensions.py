"""Whether each compiled extension fits this torch and these GPUs."""

import re
from collections.abc import Iterator, Sequence

from provision.compat import properties
from provision.compat.stack import Stack
from provision.doctor.interpreter import PythonFindings, PythonInspection
from provision.doctor.results import make_failed_check, make_passed_check, make_skipped_check
from provision.explain import explain_text, get_generic_fix
from provision.utils.checks import Check
from provision.utils.elf import Binary, format_device_codes

_TORCH_FAILURE_KINDS = ("built-against-other-torch", "cxx11-abi-mismatch")


def check_extensions(inspection: PythonInspection, gpus: Sequence[str]) -> Iterator[Check]:
    findings = inspection.findings
    if not findings.python:
        return
    if ".so" not in findings.python.suffixes:
        yield make_skipped_check("extensions", "compiled extensions are inspected only on Linux")
    elif not inspection.extensions:
        yield make_skipped_check("extensions", "this Python has none that uses torch or holds GPU code")
    for name, binaries in inspection.extensions.items():
        yield _check_extension(name, binaries, findings, gpus)


def _suggest_rebuild(kind: str, module: str, findings: PythonFindings) -> str:
    """The fix for a failure of `kind`, naming the distribution of `module` where that is known."""
    name = module.replace("_", "-")
    if findings.torch and (
        version := properties.get_torch_family_versions(Stack(torch=findings.torch.release)).get(name)
    ):
        return f"`pip install --no-deps --force-reinstall {name}=={version}`, from the index that torch came from"
    is_distribution = findings.python and name in findings.python.find_distributions()
    return get_generic_fix(kind, distribution=name) if is_distribution else get_generic_fix(kind)


def _check_extension(module: str, binaries: Sequence[Binary], findings: PythonFindings, gpus: Sequence[str]) -> Check:
    name = f"extension {module}"
    for binary in binaries:
        if failure := _diagnose_load_failure(name, module, binary, findings):
            return failure
    # A package may keep each GPU's code in a binary of its own.
    codes = {code for binary in binaries for code in binary.codes}
    if codes and (missing := [gpu for gpu in gpus if not any(code.can_run_on(gpu) for code in codes)]):
        example = next(binary.path for binary in binaries if binary.codes)
        detail = (
            f"built for another GPU architecture: it has code for "
            f"{format_device_codes(codes)}, none for {missing[0]}\n{example}"
        )
        fix = f"rebuild it with `TORCH_CUDA_ARCH_LIST='{';'.join(gpus)}'`, or list it under `[extensions]` in a recipe"
        return make_failed_check(name, detail, fix)
    code_description = f"code for {format_device_codes(codes)}" if codes else "no GPU code"
    linked = [str(binary.path) for binary in binaries if binary.uses_torch]
    if linked and not any(path in findings.loaded and not findings.loaded[path] for path in linked):
        load_error = next(filter(None, map(findings.loaded.get, linked)), "torch does not import")
        return make_skipped_check(name, f"{code_description}; not loaded: {load_error}")
    if not linked and not gpus:
        return make_skipped_check(name, f"{code_description}; no GPU is known to compare with", "name one with `--gpu`")
    return make_passed_check(name, f"loads with this torch; {code_description}" if linked else code_description)


def _diagnose_load_failure(name: str, module: str, binary: Binary, findings: PythonFindings) -> Check | None:
    path = str(binary.path)
    if binary.uses_torch and findings.python and not findings.python.torch:
        return make_failed_check(
            name, f"it needs torch, which this Python lacks\n{path}", get_generic_fix("torch-missing")
        )
    if path in findings.crashed:
        return make_failed_check(
            name,
            f"loading it {findings.crashed[path]}\n{path}",
            _suggest_rebuild("built-against-other-torch", module, findings),
        )
    error = findings.loaded.get(path)
    # Any other error may concern a library that the package preloads or treats as optional.
    causes = explain_text(f"ImportError: {error or ''}")
    cause = next((cause for cause in causes if cause.kind not in ("driver-missing", "system-library-missing")), None)
    if not error or not cause or not findings.torch:
        return None
    if cause.kind not in _TORCH_FAILURE_KINDS:
        return make_failed_check(name, f"{cause.message}\n{error}", cause.fix)
    symbol = error.rpartition("undefined symbol: ")[2]
    if "cxx11" in symbol if not findings.torch.cxx11_abi else re.search(r"(?<![a-z_]{2})Ss", symbol):
        built_for = (
            f"the other C++ string ABI than torch {findings.torch.version}'s (`cxx11abi={findings.torch.cxx11_abi}`)"
        )
        return make_failed_check(
            name, f"built for {built_for}\n{error}", _suggest_rebuild("cxx11-abi-mismatch", module, findings)
        )
    detail = f"built for another torch than {findings.torch.version}\n{error}"
    return make_failed_check(name, detail, _suggest_rebuild("built-against-other-torch", module, findings))
