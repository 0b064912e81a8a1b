"""Imports one GPU framework and runs a kernel through it. It runs under the environment's or the user's Python."""

from __future__ import annotations

import importlib
from typing import Any, Callable

COUNT = 256
EXPECTED = [index * index + 1 for index in range(COUNT)]


def handle_request(request: dict[str, Any], emit_record: Callable[[str, object], None]) -> None:
    module = importlib.import_module(request["module"])
    emit_record("imported", True)
    if request["has_gpu"]:
        values = _KERNELS[request["module"]](module)
        if values is not None:
            emit_record("wrong_count", COUNT - sum(int(value) == expected for value, expected in zip(values, EXPECTED)))


def _run_cupy(cupy: Any) -> Any:
    source = 'extern "C" __global__ void fill(int* out) { out[threadIdx.x] = threadIdx.x * threadIdx.x + 1; }'
    values = cupy.zeros(COUNT, "int32")
    cupy.RawKernel(source, "fill")((1,), (COUNT,), (values,))
    return values.tolist()


def _run_jax(jax: Any) -> Any:
    indexes = jax.device_put(jax.numpy.arange(COUNT), jax.devices("gpu")[0])
    return jax.jit(lambda values: values * values + 1)(indexes).tolist()


def _run_tensorflow(tensorflow: Any) -> Any:
    tensorflow.config.set_soft_device_placement(False)  # otherwise it falls back to the CPU
    with tensorflow.device("/GPU:0"):
        indexes = tensorflow.constant([float(index) for index in range(COUNT)])
        return (indexes * indexes + 1).numpy().tolist()


def _run_triton(triton: Any) -> Any:
    torch = importlib.import_module("torch")
    if torch.cuda.get_device_capability() < (8, 0):  # recent releases do not support older GPUs
        return None
    values = torch.zeros(COUNT, dtype=torch.int32, device="cuda")
    importlib.import_module(".triton_kernel", __package__).fill[(1,)](values)
    return values.tolist()


def _run_numba(cuda: Any) -> Any:
    def fill(out: Any) -> None:
        index = cuda.grid(1)
        out[index] = index * index + 1

    values = cuda.device_array(COUNT, "int32")
    cuda.jit(fill)[1, COUNT](values)
    return values.copy_to_host().tolist()


_KERNELS = {
    "cupy": _run_cupy,
    "jax": _run_jax,
    "tensorflow": _run_tensorflow,
    "triton": _run_triton,
    "numba.cuda": _run_numba,
}
