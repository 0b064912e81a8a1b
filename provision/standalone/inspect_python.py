"""Inspects a Python and tests its torch. It runs under the user's Python, 3.6 or later.

Each finding is emitted immediately, so that a crash loses none.
"""

import ctypes
import importlib.machinery
import importlib.util
import json
import os
import signal
import sys
import sysconfig
import time
import traceback
from typing import Any, Callable

_BATCH_SIZE = 16


def describe_python() -> "dict[str, Any]":
    torch = importlib.util.find_spec("torch")
    finders = [module for name, module in sys.modules.items() if name.startswith("__editable__")]
    library = os.path.dirname(os.__file__)
    return {
        "executable": sys.executable,
        "version": ".".join(map(str, sys.version_info[:3])),
        "prefix": sys.prefix,
        "include": sysconfig.get_path("include"),
        "paths": [path for path in sys.path if path not in (library, os.path.join(library, "lib-dynload"))],
        "editable": {name: path for module in finders for name, path in getattr(module, "MAPPING", {}).items()},
        "suffixes": importlib.machinery.EXTENSION_SUFFIXES,
        "torch": os.path.dirname(torch.origin) if torch and torch.origin else None,
    }


def describe_torch(torch: Any) -> "dict[str, Any]":
    # Unlike `torch.cuda.get_arch_list`, this needs no GPU.
    codes = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
    return {
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "codes": codes.split(),
        "cxx11_abi": bool(torch.compiled_with_cxx11_abi()),
    }


def load_in_subprocesses(paths: "list[str]", seconds: int, emit_record: Callable[[str, object], None]) -> None:
    """Each in a child, since two binaries that register the same operators cannot share a process."""
    children = {}
    for path in paths:
        child = os.fork()
        if child == 0:
            signal.alarm(seconds)
            try:
                ctypes.CDLL(path, os.RTLD_NOW)
                emit_record("loaded", {path: None})
            except OSError as error:
                emit_record("loaded", {path: str(error)[:3000]})
            os._exit(0)
        children[child] = path
    for child, path in children.items():
        status = os.waitpid(child, 0)[1]
        if status:
            hung = os.WTERMSIG(status) == signal.SIGALRM
            emit_record("crashed", {path: "hangs" if hung else f"ends the process ({os.WTERMSIG(status) or 'exit'})"})


def run_torch_kernels(torch: Any) -> int:
    """A kernel of torch's own and one of cuBLAS, on each GPU."""
    torch.cuda.init()
    torch.backends.cudnn.version()  # raises if another release's cuDNN was loaded
    for index in range(torch.cuda.device_count()):
        ones = torch.ones(8, 8, device=f"cuda:{index}")
        if (ones @ ones).tolist() != [[8] * 8] * 8:
            raise ArithmeticError(f"a matrix product came out wrong on GPU {index}")
    return int(torch.cuda.device_count())


def list_mapped_files() -> "list[str]":
    if not os.path.exists("/proc/self/maps"):
        return []
    with open("/proc/self/maps", errors="replace") as file:
        return sorted({line[line.index("/") :].rstrip() for line in file if ".so" in line and "/" in line})


def wait_for_request(path: str) -> Any:
    """`doctor` looks for extensions and GPUs while torch is imported."""
    parent = os.getppid()
    while not os.path.exists(path):
        if os.getppid() != parent:
            os._exit(1)
        time.sleep(0.01)
    with open(path, "rb") as file:
        return json.load(file)


def handle_request(request: "dict[str, str]", emit_record: Callable[[str, object], None]) -> None:
    python = describe_python()
    emit_record("python", python)
    if not python["torch"]:
        return
    try:
        torch = importlib.import_module("torch")
        emit_record("torch", describe_torch(torch))
    except Exception:
        emit_record("import_error", traceback.format_exc())
        return
    orders = wait_for_request(request["tasks_path"])
    for start in range(0, len(orders["load"]), _BATCH_SIZE):  # before CUDA starts, which a child cannot share
        load_in_subprocesses(orders["load"][start : start + _BATCH_SIZE], orders["seconds"], emit_record)
    if orders["compute"] and torch.version.cuda:
        try:
            emit_record("computed", run_torch_kernels(torch))
        except Exception:
            emit_record("compute_error", traceback.format_exc())
    emit_record("mapped", list_mapped_files())
    os._exit(0)  # finalizing torch is slow, and proves nothing
