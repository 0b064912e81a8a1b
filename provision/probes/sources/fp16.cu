#include "probe.h"

#include <cuda_fp16.h>

__global__ void add_in_half(float* values) {
    __half large = __float2half(2048.0f), small = __float2half(values[threadIdx.x]);
#if __CUDA_ARCH__ >= 530
    values[threadIdx.x] = __half2float(__hadd(large, small));
#else
    values[threadIdx.x] = __half2float(__float2half(__half2float(large) + __half2float(small)));
#endif
}

// Above 2048 a half holds even numbers only, so these sums show that it really was rounded.
void check() {
    float* values = probe::counting<float>(3);
    add_in_half<<<1, 3>>>(values);
    probe::expect("2048 + 1", probe::download(values), 2048);
    probe::expect("2048 + 3", probe::download(values + 2), 2052);
}
