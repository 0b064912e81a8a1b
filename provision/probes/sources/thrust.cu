#include "probe.h"

#include <thrust/device_ptr.h>
#include <thrust/for_each.h>

struct Triple {
    __host__ __device__ void operator()(int& value) const { value *= 3; }
};

void check() {
    thrust::device_ptr<int> values(probe::counting<int>(1000));
    thrust::for_each(values, values + 1000, Triple());
    probe::expect("the first value", probe::download(values.get()), 3);
    probe::expect("the last value", probe::download(values.get() + 999), 3000);
}
