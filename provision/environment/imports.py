"""Checks that the modules under `[verify] imports` import from the recipe's directory."""

import re
from collections.abc import Sequence
from pathlib import Path

from provision.environment.model import Environment
from provision.explain import explain_text
from provision.host.machine import detect_machine
from provision.utils.checks import Check
from provision.utils.process import run_process
from provision.utils.redact import redact_secrets

IMPORT_TIMEOUT = 600
GPU_REQUIRED_ERROR = re.compile(
    r"no NVIDIA driver|No CUDA GPUs|0 active drivers|stub library|CUDA is not available", re.I
)
# An extension module needs torch's libraries to be loaded first.
# A directory without `__init__.py` imports as an empty package, and precedes the finder of an editable install.
_SCRIPT = """\
import importlib, sys
*_, module = [importlib.import_module(name) for name in sys.argv[1:]]
if "." not in module.__name__ and hasattr(module, "__path__") and not getattr(module, "__file__", None):
    specs = [finder.find_spec(module.__name__, None) for finder in sys.meta_path if hasattr(finder, "find_spec")]
    if any(spec and spec.has_location for spec in specs):
        sys.exit(%d)
"""
_SHADOWED_STATUS = 86


def check_imports(environment: Environment, modules: Sequence[str], directory: Path) -> list[Check]:
    return [_check_import(environment, module, directory) for module in modules]


def _check_import(environment: Environment, module: str, directory: Path) -> Check:
    name, preloaded = f"import {module}", ["torch"] if environment.stack.torch else []
    result = run_process(
        [environment.python, "-B", "-s", "-c", _SCRIPT % _SHADOWED_STATUS, *preloaded, module],
        cwd=directory,
        env=environment.get_variables(),
        timeout=IMPORT_TIMEOUT,
    )
    if result.ok:
        return Check(name=name, status="passed", detail="from the recipe's directory")
    if result.status == _SHADOWED_STATUS:
        detail = f"the directory `{module}` hides the editable module of the same name"
        return Check(name=name, status="failed", detail=detail, fix="rename the directory, or remove `editable`")
    output = redact_secrets(result.output.strip())
    error = "it timed out" if result.timed_out else output.rpartition("\n")[2] or f"exit status {result.status}"
    if GPU_REQUIRED_ERROR.search(error) and not detect_machine().gpus:
        return Check(name=name, status="skipped", detail="not imported, which needs a GPU")
    locations = re.findall(r'File "([^<"]+)", line (\d+)', output)
    detail = f"{error}\nat {':'.join(locations[-1])}" if locations else error
    fix = next((cause.fix for cause in explain_text(output)), "fix that line, or pin the package that it uses")
    if missing := re.search(r"No module named '(\w+)'", error):
        fix = f"add the package that provides `{missing[1]}` to `pypi`, or its source to `[extensions]`"
    return Check(name=name, status="failed", detail=detail, fix=fix)
