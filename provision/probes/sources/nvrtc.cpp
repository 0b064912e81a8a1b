#include "probe.h"

#include <nvrtc.h>

void check() {
    const char* source = "extern \"C\" __global__ void answer(int* out) { *out = 1234 * 7; }";
    nvrtcProgram program;
    size_t size;
    CALL(nvrtcCreateProgram(&program, source, "answer.cu", 0, NULL, NULL));
    CALL(nvrtcCompileProgram(program, 0, NULL));
    CALL(nvrtcGetPTXSize(program, &size));
    char* ptx = new char[size];
    CALL(nvrtcGetPTX(program, ptx));
    probe::expect("whether the PTX holds the product", strstr(ptx, "8638") != NULL, 1);
}
