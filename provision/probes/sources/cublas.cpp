#include "probe.h"

#include <cublas_v2.h>

void check() {
    cublasHandle_t handle;
    float *values = probe::counting<float>(10), product;
    CALL(cublasCreate(&handle));
    CALL(cublasSdot(handle, 10, values, 1, values, 1, &product));
    probe::expect("the dot product", product, 385);
}
