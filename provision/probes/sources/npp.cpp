#include "probe.h"

#include <npps.h>

void check() {
    NppStreamContext context = {};
    cudaDeviceProp device;
    CUDA(cudaGetDevice(&context.nCudaDeviceId));
    CUDA(cudaGetDeviceProperties(&device, context.nCudaDeviceId));
    context.nMultiProcessorCount = device.multiProcessorCount;
    context.nMaxThreadsPerMultiProcessor = device.maxThreadsPerMultiProcessor;
    context.nMaxThreadsPerBlock = device.maxThreadsPerBlock;
    context.nSharedMemPerBlock = device.sharedMemPerBlock;
    context.nCudaDevAttrComputeCapabilityMajor = device.major;
    context.nCudaDevAttrComputeCapabilityMinor = device.minor;
    float* values = probe::counting<float>(4);
    CALL(nppsAddC_32f_I_Ctx(10, values, 4, context));
    probe::expect("the sum", probe::download(values + 3), 14);
}
