#include "probe.h"

#include <nvjpeg.h>

void check() {
    nvjpegHandle_t handle;
    int major;
    CALL(nvjpegCreateSimple(&handle));
    CALL(nvjpegGetProperty(MAJOR_VERSION, &major));
    probe::expect("the library's major version", major, NVJPEG_VER_MAJOR);
}
