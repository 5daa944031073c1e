// Enough of NVIDIA's driver for IREE and anychip to make their calls. Memory is the host's, and kernels do nothing.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define NOTHING(name) int name() { return 0; }
#define HANDLE(name) int name(void **handle) { *handle = malloc(1); return 0; }
#define COPY(name) int name(void *to, void *from, size_t size) { memmove(to, from, size); return 0; }
#define ALLOCATE(name) \
  int name(void **at, size_t size) { *at = memset(aligned_alloc(512, (size | 511) + 1), 0, size); return 0; }

// A function's handle is its name. `shape` is the grid, the threads and the shared memory.
void (*on_launch)(const char *name, unsigned *shape, void **arguments);

int cuLaunchKernel(char *name, unsigned a, unsigned b, unsigned c, unsigned x, unsigned y, unsigned z, unsigned shared,
                   void *stream, void **arguments) {
  unsigned shape[] = {a, b, c, x, y, z, shared};
  if (on_launch) on_launch(name, shape, arguments);
  return 0;
}
int cuModuleGetFunction(char **function, void *module, char *name) { *function = strdup(name); return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device) { *device = 0; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "no card"); return 0; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetAttribute(int *value, int which) { *value = which == 75 ? 9 : which == 76 ? 0 : 1 << 20; return 0; }
int cuMemHostGetDevicePointer(void **device, void *host) { *device = host; return 0; }
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = 1 << 22; return 0; }
int cuEventElapsedTime(float *milliseconds) { *milliseconds = 0.5; return 0; }

HANDLE(cuDevicePrimaryCtxRetain) HANDLE(cuStreamCreate) HANDLE(cuEventCreate) HANDLE(cuModuleLoadDataEx)
HANDLE(cuModuleLoadData) HANDLE(cuGraphCreate) HANDLE(cuGraphAddKernelNode_v2) HANDLE(cuGraphAddEventRecordNode)
HANDLE(cuGraphInstantiateWithFlags)
// Nothing is freed, since IREE 3.14's cache of buffers frees each one twice.
ALLOCATE(cuMemAlloc) ALLOCATE(cuMemAlloc_v2) ALLOCATE(cuMemAllocManaged) ALLOCATE(cuMemHostAlloc)
COPY(cuMemcpyAsync) COPY(cuMemcpyHtoDAsync) COPY(cuMemcpyHtoDAsync_v2) COPY(cuMemcpyHtoD_v2) COPY(cuMemcpyDtoH_v2)
COPY(cuMemcpyDtoHAsync_v2) COPY(cuMemcpyDtoDAsync_v2) NOTHING(cuMemFreeHost) NOTHING(cuCtxSynchronize)
NOTHING(cuInit) NOTHING(cuCtxSetCurrent) NOTHING(cuCtxPushCurrent_v2) NOTHING(cuCtxPopCurrent_v2)
NOTHING(cuFuncSetAttribute) NOTHING(cuModuleUnload) NOTHING(cuStreamSynchronize) NOTHING(cuMemFree_v2)
NOTHING(cuGraphAddDependencies) NOTHING(cuGraphAddDependencies_v2) NOTHING(cuGraphExecKernelNodeSetParams_v2)
NOTHING(cuGraphLaunch) NOTHING(cuGraphDestroy) NOTHING(cuGraphExecDestroy) NOTHING(cuMemsetD8_v2)
NOTHING(cuCtxGetCurrent) NOTHING(cuEventRecord) NOTHING(cuEventSynchronize) NOTHING(cuEventDestroy_v2)

int cuGetProcAddress(const char *name, void **function) {
  void *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  *function = found ? found : (void *)cuInit;
  return 0;
}
int cuGetProcAddress_v2(const char *name, void **function) { return cuGetProcAddress(name, function); }
