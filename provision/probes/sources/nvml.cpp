#include "probe.h"

#include <nvml.h>

void check() {
    int by_nvml, by_runtime;
    CALL(nvmlInit());
    CALL(nvmlSystemGetCudaDriverVersion(&by_nvml));
    CUDA(cudaDriverGetVersion(&by_runtime));
    probe::expect("whether NVML and CUDA both name a driver", by_nvml >= 10000 && by_runtime >= 10000, 1);
}
