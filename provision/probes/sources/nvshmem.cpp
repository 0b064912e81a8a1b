#include "probe.h"

#include <nvshmem_host.h>

// Initializing NVSHMEM needs a launcher, so this checks only that the headers and the library agree.
void check() {
    int major = 0, minor = 0;
    nvshmem_info_get_version(&major, &minor);
    probe::expect("the major version", major, NVSHMEM_MAJOR_VERSION);
}
