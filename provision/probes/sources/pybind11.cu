#include <pybind11/pybind11.h>

#define PROBE_MODULE
#include "probe.h"

__global__ void scale(int* value, int factor) { *value *= factor; }

int product_on(int device, int value, int factor) {
    CUDA(cudaSetDevice(device));
    int* memory = probe::upload(&value, 1);
    scale<<<1, 1>>>(memory, factor);
    return probe::download(memory);
}

PYBIND11_MODULE(pybind11_probe, module) { module.def("product_on", &product_on); }
