"""Real torch: the probes of every CUDA library, and a `torch/extension.h` module written for torch 1.4."""

import json
import shutil

import pytest

from provision.recipe.parse import CUDA_LIBRARIES
from tests.conftest import run_provision
from tests.support.projects import write_files

pytestmark = pytest.mark.real

RECIPE = """\
[stack]
python = "3.12"
cuda = "12.8"
torch = "2.9"
cuda-libraries = ["all"]
[dependencies]
pypi = ["numpy"]
[extensions]
scaling = { path = "source", editable = true, patches = ["offset.diff"] }
[verify]
imports = ["scaling"]
"""
PROJECT = {
    "setup.py": """\
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

extension = CUDAExtension("scaling", ["module.cpp", "kernel.cu"], extra_compile_args=["-Iinclude"])
setup(name="scaling", ext_modules=[extension], cmdclass={"build_ext": BuildExtension}, packages=["helpers"])
""",
    "helpers/__init__.py": "from ..models import functions",  # imports only in place
    "module.cpp": """\
#include <torch/extension.h>
#include <THC/THC.h>
#include "offset.h"
void launch_scale(float* values, int count, float factor);
torch::Tensor scale(torch::Tensor input, float factor) {
    AT_CHECK(input.dim() == 1, "input must be a vector");
    CHECK_GT(factor, 0);
    auto output = input.contiguous().clone();
    if (!input.is_cuda()) {
        AT_DISPATCH_FLOATING_TYPES(output.type(), "scale", [&] {
            for (int i = 0; i < THCCeilDiv(output.numel(), 1L); ++i) output.data<scalar_t>()[i] *= factor + OFFSET;
        });
        return output;
    }
    THCState* state = at::globalContext().lazyInitCUDA();
    THCudaCheck(cudaStreamSynchronize(THCState_getCurrentStream(state)));
    THCudaFree(state, THCudaMalloc(state, 16));
    launch_scale(output.data_ptr<float>(), output.numel(), factor);
    return output;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("scale", &scale); }
""",
    "include/offset.h": "#define OFFSET 100\n",
    "kernel.cu": """\
__global__ void scale_kernel(float* values, float factor) { values[blockIdx.x] *= min(factor, FLT_MAX); }
void launch_scale(float* values, int count, float factor) { scale_kernel<<<count, 1>>>(values, factor); }
""",
}


def test_torch_extension_and_library_probes_compile(tmp_path, real_variables):
    write_files(tmp_path / "source", PROJECT)
    patch = "--- a/include/offset.h\n+++ b/include/offset.h\n@@ -1 +1 @@\n-#define OFFSET 100\n+#define OFFSET 0\n"
    (tmp_path / "offset.diff").write_text(patch)
    (tmp_path / "provision.toml").write_text(RECIPE)

    def run_command(*argv):
        result = run_provision(*argv, cwd=tmp_path, env=real_variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    try:
        checks = {
            check["name"]: check for check in json.loads(run_command("create", "--gpu", "9.0", "--json"))["checks"]
        }
        for name in (*CUDA_LIBRARIES, "torch op", "pybind11"):
            assert checks[name]["code"] in ("compiled-not-run", "ran-on-gpu"), checks[name]

        assert checks["import scaling"]["status"] == "passed"

        script = "import torch, scaling; print(scaling.scale(torch.tensor([1.0, 2.0]), 3).tolist())"
        assert run_command("run", "python", "-c", script) == "[3.0, 6.0]\n"
        assert json.loads(run_command("create", "--json"))["changed"] is False
        assert json.loads(run_command("build", "source", "--json"))["cached"] is True
    finally:
        shutil.rmtree(tmp_path / ".provision", ignore_errors=True)  # several gigabytes
