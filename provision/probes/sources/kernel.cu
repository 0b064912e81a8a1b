#include "probe.h"

__global__ void square(int* values) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    values[i] *= values[i];
}

void check() {
    int* values = probe::counting<int>(256);
    square<<<4, 64>>>(values);
    for (int i = 0; i < 256; i += 51) probe::expect("a square", probe::download(values + i), (i + 1) * (i + 1));
}
