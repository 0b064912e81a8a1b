"""Queries NVML, or loads the driver and runs a kernel on each GPU with no toolkit. Either can hang or crash."""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from provision.host.machine import detect_machine
from provision.standalone.probe_runner import find_gpus

_THREADS = 256
_COMPUTE_MODE = 20
# out[i] = i * i + 1. The driver compiles it, so it runs on any GPU.
KERNEL = """
.version 4.2
.target sm_%d
.address_size 64
.visible .entry squares(.param .u64 out) {
    .reg .u32 i, value;
    .reg .u64 base, address;
    ld.param.u64 base, [out];
    cvta.to.global.u64 base, base;
    mov.u32 i, %%tid.x;
    mad.lo.u32 value, i, i, 1;
    mad.wide.u32 address, i, 4, base;
    st.global.u32 [address], value;
    ret;
}
"""


class DriverError(Exception):
    pass


def inspect_driver() -> dict[str, Any]:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError as error:
        return {"problem": str(error)}
    api = ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(api))
    gpus, problem, _ = find_gpus()
    for gpu in gpus:
        try:
            _run_kernel(cuda, gpu)
        except DriverError as error:
            gpu["failure"] = str(error)
    return {
        "library": _find_driver_library(),
        "api": api.value,
        "status": cuda.cuInit(0),
        "problem": problem,
        "gpus": gpus,
    }


def _find_driver_library() -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        return next(line[line.index("/") :] for line in lines if "/libcuda.so" in line)
    return "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"


def _run_kernel(cuda: ctypes.CDLL, gpu: dict[str, Any]) -> None:
    def call(name: str, *arguments: object) -> None:
        if status := getattr(cuda, name)(*arguments):
            text = ctypes.c_char_p()
            cuda.cuGetErrorString(status, ctypes.byref(text))
            raise DriverError(f"{name}: {(text.value or b'error').decode()} ({status})")

    device, mode, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_uint64()
    context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    results = (ctypes.c_uint32 * _THREADS)()
    size = ctypes.c_size_t(ctypes.sizeof(results))
    call("cuDeviceGet", ctypes.byref(device), gpu["index"])
    call("cuDeviceGetAttribute", ctypes.byref(mode), _COMPUTE_MODE, device)
    gpu["exclusive"] = mode.value != 0
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    target = 50 if float(gpu["architecture"]) >= 5 else 30
    call("cuModuleLoadData", ctypes.byref(module), (KERNEL % target).encode())
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"squares")
    call("cuMemAlloc_v2", ctypes.byref(memory), size)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
    call("cuLaunchKernel", kernel, 1, 1, 1, _THREADS, 1, 1, 0, None, parameters, None)
    call("cuMemcpyDtoH_v2", results, memory, size)
    if wrong := [index for index, value in enumerate(results) if value != index * index + 1]:
        raise DriverError(f"the kernel computed {len(wrong)} of {_THREADS} values wrongly")


def handle_request(request: dict[str, str], emit_record: Callable[[str, object], None]) -> None:
    emit_record("result", inspect_driver() if request["interface"] == "cuda" else msgspec.to_builtins(detect_machine()))
