#include "probe.h"

#include <cudnn.h>

void check() {
    cudnnHandle_t handle;
    cudnnTensorDescriptor_t tensor;
    float *values = probe::counting<float>(4), factor = 3;
    CALL(cudnnCreate(&handle));
    CALL(cudnnCreateTensorDescriptor(&tensor));
    CALL(cudnnSetTensor4dDescriptor(tensor, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, 1, 2, 2));
    CALL(cudnnScaleTensor(handle, tensor, values, &factor));
    probe::expect("the scaled value", probe::download(values + 3), 12);
}
