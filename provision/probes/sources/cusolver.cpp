#include "probe.h"

#include <cusolverDn.h>

void check() {
    cusolverDnHandle_t handle;
    const float symmetric[] = {4, 6, 6, 25};
    float* matrix = probe::upload(symmetric, 4);
    int size;
    CALL(cusolverDnCreate(&handle));
    CALL(cusolverDnSpotrf_bufferSize(handle, CUBLAS_FILL_MODE_LOWER, 2, matrix, 2, &size));
    float* work = probe::counting<float>(size + 1);
    CALL(cusolverDnSpotrf(handle, CUBLAS_FILL_MODE_LOWER, 2, matrix, 2, work, size, probe::counting<int>(1)));
    probe::expect("the Cholesky factor's corner", probe::download(matrix + 3), 4);
}
