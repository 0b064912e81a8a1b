/* Stands in for libcuda.so.1 and libnvidia-ml.so.1, with one H100. FAULT in the environment makes it sick. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int has(const char *fault) { return getenv("FAULT") && !strcmp(getenv("FAULT"), fault); }

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (has("hang")) pause();
    if (has("crash")) raise(SIGSEGV);
    if (has("mismatch")) return 803;
    if (has("unknown")) return 999;
    return has("no-gpu") || (visible && *visible != '0') ? 100 : 0;
}
int cuGetErrorString(int status, const char **text) {
    *text = status == 803 ? "system has unsupported display driver / cuda driver combination"
          : status == 2   ? "out of memory" : "unknown error";
    return 0;
}
int cuDriverGetVersion(int *version) { *version = has("old") ? 11040 : 12080; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "H100"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute == 75 ? 9 : 0; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return has("full") ? 2 : 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuModuleLoadData(void **module, const char *ptx) { return strstr(ptx, ".entry squares") ? 0 : 200; }
int cuModuleGetFunction(void **kernel, void *module, const char *name) { return 0; }
int cuMemAlloc_v2(void **memory, size_t size) { *memory = calloc(1, size); return 0; }
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }
int cuLaunchKernel(void *kernel, int gx, int gy, int gz, int threads, int by, int bz, int shared, void *stream,
                   unsigned ***parameters, void **extra) {
    for (int i = has("wrong"); i < threads; i++) (*parameters[0])[i] = i * i + 1;
    return 0;
}

int nvmlInitWithFlags(unsigned flags) { return has("mismatch") || has("nvml-mismatch") ? 18 : 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, has("old") ? "470.82.01" : "570.86.15"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = !has("no-gpu"); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { return 0; }
int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) { *major = 9, *minor = 0; return 0; }
int nvmlDeviceGetMemoryInfo(void *handle, unsigned long long *sizes) { sizes[0] = 80ull << 30; return 0; }
int nvmlDeviceGetName(void *handle, char *name, unsigned size) { strcpy(name, "H100"); return 0; }
