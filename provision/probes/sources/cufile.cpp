#include "probe.h"

#include <cufile.h>

// Reading needs a file system with GPUDirect, which says nothing about the toolkit. Looking a buffer up does not.
void check() {
    CUfileError_t status = cuFileBufDeregister(probe::counting<int>(4));
    probe::expect("whether an unregistered buffer is refused", status.err != CU_FILE_SUCCESS, 1);
}
