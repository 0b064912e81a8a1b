#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
__global__ void twice_kernel(float* values) { values[threadIdx.x] *= 2; }
torch::Tensor twice(torch::Tensor x) {
    if (!x.is_cuda()) return x * 2;
    twice_kernel<<<1, x.numel(), 0, at::cuda::getCurrentCUDAStream()>>>(x.data_ptr<float>());
    return x;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("twice", &twice); }
