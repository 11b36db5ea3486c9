/* Stands in for the CUDA driver: it runs nothing, and notes what each launch would have run. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
} Config;

void (*on_launch)(const Config *config, const char *function, void **parameters);

int cuLaunchKernelEx(const Config *config, const char *function, void **parameters, void **extra) {
    if (on_launch)
        on_launch(config, function, parameters);
    return 0;
}

/* A descriptor holds its address and its sizes. */
int cuTensorMapEncodeTiled(uint64_t *map, int type, unsigned rank, uint64_t address,
                           const uint64_t *sizes) {
    memset(map, 0, 128);
    map[0] = address;
    memcpy(map + 1, sizes, rank * sizeof *sizes);
    return 0;
}

int cuPointerGetAttribute(uint64_t *on_device, int attribute, uint64_t address) {
    *on_device = address;
    return 0;
}

/* A function is its name, at an address of its own. */
int cuModuleGetFunction(char **function, void *module, const char *name) {
    *function = strdup(name);
    return 0;
}

int cuFuncGetAttribute(int *value, int attribute) {
    const int max_threads = 0;
    *value = attribute == max_threads ? 1024 : 0;
    return 0;
}

/* The only one that matters is an H100's shared memory. */
int cuDeviceGetAttribute(int *value) {
    *value = 232448;
    return 0;
}

#define GIVES_A_HANDLE(name) int name(void **handle) { *handle = handle; return 0; }
GIVES_A_HANDLE(cuCtxGetCurrent)
GIVES_A_HANDLE(cuModuleLoadData)

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuStreamIsCapturing)
