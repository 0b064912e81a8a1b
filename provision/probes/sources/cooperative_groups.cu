#include "probe.h"

#include <cooperative_groups.h>

__global__ void sum_of_tile(int* values) {
    auto tile = cooperative_groups::tiled_partition<32>(cooperative_groups::this_thread_block());
    int sum = values[threadIdx.x];
    for (int distance = 16; distance; distance /= 2) sum += tile.shfl_down(sum, distance);
    if (tile.thread_rank() == 0) values[threadIdx.x] = sum;
}

void check() {
    int* values = probe::counting<int>(64);
    sum_of_tile<<<1, 64>>>(values);
    probe::expect("the first tile's sum", probe::download(values), 528);
    probe::expect("the second tile's sum", probe::download(values + 32), 1552);
}
