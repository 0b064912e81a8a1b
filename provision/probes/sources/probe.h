// What all probes share. A probe is run as `probe DEVICE`, or as `probe --load` to show that it starts at all.
#pragma once
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(PROBE_CUDA) && CUDART_VERSION / 10 != PROBE_CUDA
#error "PROVISION_MIXED_TOOLKIT: cuda_runtime.h is of another release than the toolkit"
#endif
#if defined(__NVCC__) && CUDART_VERSION / 10 != __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__
#error "PROVISION_MIXED_TOOLKIT: cuda_runtime.h is of another release than nvcc"
#endif

// Every CUDA library says success with 0.
#define CALL(call) probe::called((int)(call), #call)
#define CUDA(call) probe::cuda_called((call), #call)

namespace probe {

inline void called(int status, const char* call) {
    if (status == 0) return;
    printf("%s failed with status %d\n", call, status);
    exit(1);
}

inline void cuda_called(cudaError_t status, const char* call) {
    if (status == cudaSuccess) return;
    printf("%s failed: %s\n", call, cudaGetErrorString(status));
    exit(1);
}

inline void expect(const char* what, double got, double wanted) {
    if (got - wanted <= 1e-4 && wanted - got <= 1e-4) return;
    printf("wrong value: %s is %g, not %g\n", what, got, wanted);
    exit(1);
}

template <typename T>
T* upload(const T* values, int count) {
    void* memory;
    CUDA(cudaMalloc(&memory, count * sizeof(T)));
    CUDA(cudaMemcpy(memory, values, count * sizeof(T), cudaMemcpyHostToDevice));
    return (T*)memory;
}

// 1, 2, ... count, on the GPU.
template <typename T>
T* counting(int count) {
    T* values = new T[count];
    for (int i = 0; i < count; i++) values[i] = (T)(i + 1);
    T* memory = upload(values, count);
    delete[] values;
    return memory;
}

template <typename T>
T download(const T* memory) {
    T value;
    CUDA(cudaGetLastError());
    CUDA(cudaDeviceSynchronize());
    CUDA(cudaMemcpy(&value, memory, sizeof(T), cudaMemcpyDeviceToHost));
    return value;
}

}  // namespace probe

#ifndef PROBE_MODULE
void check();

int main(int count, char** words) {
    if (count != 2) return 2;
    if (strcmp(words[1], "--load") == 0) return 0;
    CUDA(cudaSetDevice(atoi(words[1])));
    check();
    return 0;
}
#endif
