#include "probe.h"

#include <nvtx3/nvToolsExt.h>

// With no profiler attached, both calls say that they keep no count.
void check() {
    int opened = nvtxRangePushA("probe");
    probe::expect("the depth of the closed range", nvtxRangePop(), opened);
}
