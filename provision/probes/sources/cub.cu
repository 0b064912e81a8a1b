#include "probe.h"

#include <cub/block/block_reduce.cuh>
#include <cub/version.cuh>

#if defined(PROBE_CUB) && CUB_VERSION / 100 != PROBE_CUB
#error "PROVISION_MIXED_TOOLKIT: CUB is of another release than the toolkit"
#endif

__global__ void sum_of_block(int* values) {
    using Reduce = cub::BlockReduce<int, 128>;
    __shared__ typename Reduce::TempStorage storage;
    int sum = Reduce(storage).Sum(values[threadIdx.x]);
    if (threadIdx.x == 0) values[0] = sum;
}

void check() {
    int* values = probe::counting<int>(128);
    sum_of_block<<<1, 128>>>(values);
    probe::expect("the block's sum", probe::download(values), 8256);
}
