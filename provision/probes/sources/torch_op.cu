// These headers take a fraction of the time of torch/extension.h, and reach the same ABI and libraries.
#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#define PROBE_MODULE
#include "probe.h"

__global__ void square(float* values) { values[threadIdx.x] *= values[threadIdx.x]; }

void square_in_place(const at::Tensor& values) {
    c10::cuda::CUDAGuard on_its_gpu(values.device());
    square<<<1, (unsigned)values.numel(), 0, c10::cuda::getCurrentCUDAStream()>>>(values.data_ptr<float>());
    CUDA(cudaGetLastError());
}

TORCH_LIBRARY(provision, library) { library.def("square_(Tensor(a!) values) -> ()", &square_in_place); }
