#include "probe.h"

#include <nvJitLink.h>

void check() {
    const char ptx[] = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry empty() { ret; }\n";
    const char* options[] = {"-arch=sm_80"};
    nvJitLinkHandle linker;
    size_t size;
    CALL(nvJitLinkCreate(&linker, 1, options));
    CALL(nvJitLinkAddData(linker, NVJITLINK_INPUT_PTX, (void*)ptx, sizeof ptx, "empty"));
    CALL(nvJitLinkComplete(linker));
    CALL(nvJitLinkGetLinkedCubinSize(linker, &size));
    char* cubin = new char[size];
    CALL(nvJitLinkGetLinkedCubin(linker, cubin));
    probe::expect("whether machine code came out", memcmp(cubin + 1, "ELF", 3) == 0, 1);
}
