#include "probe.h"

#include <nccl.h>

void check() {
    ncclComm_t alone;
    int device, zeros[4] = {}, *sums = probe::upload(zeros, 4);
    CUDA(cudaGetDevice(&device));
    CALL(ncclCommInitAll(&alone, 1, &device));
    CALL(ncclAllReduce(probe::counting<int>(4), sums, 4, ncclInt, ncclSum, alone, 0));
    probe::expect("the reduced value", probe::download(sums + 3), 4);
    CALL(ncclCommDestroy(alone));
}
