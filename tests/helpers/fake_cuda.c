// Enough of NVIDIA's driver for IREE and anychip to make their calls. Memory is the host's, and kernels do nothing.
// Like the real one, it refuses a thread that has no context, an empty grid, and more memory than it has.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, ALIGNMENT = 512 };

static __thread void *contexts[16];
static __thread int depth;
static char primary;
_Atomic size_t bytes_held, bytes_there = SIZE_MAX, allocations, second_frees;

#define CURRENT if (!contexts[depth]) return INVALID_CONTEXT
#define NOTHING(name) int name() { return 0; }
#define IN_CONTEXT(name) int name() { CURRENT; return 0; }
#define HANDLE(name) int name(void **handle) { CURRENT; *handle = malloc(1); return 0; }
#define COPY(name) int name(void *to, void *from, size_t size) { CURRENT; memmove(to, from, size); return 0; }
#define ALIAS(name, other) int name() __attribute__((alias(#other)));

// A function's handle is its name. `shape` is the grid, the threads and the shared memory.
void (*on_launch)(const char *name, unsigned *shape, void **arguments);

int cuLaunchKernel(char *name, unsigned a, unsigned b, unsigned c, unsigned x, unsigned y, unsigned z, unsigned shared,
                   void *stream, void **arguments) {
  CURRENT;
  if (!a || !b || !c) return INVALID_VALUE;
  unsigned shape[] = {a, b, c, x, y, z, shared};
  if (on_launch) on_launch(name, shape, arguments);
  return 0;
}

// A buffer's size is kept before it. Its memory is never given back, so that a second free can be seen.
int cuMemHostAlloc(char **at, size_t size) {
  CURRENT;
  char *whole = calloc(size + 2 * ALIGNMENT, 1);
  *at = whole + 2 * ALIGNMENT - (uintptr_t)whole % ALIGNMENT;
  return 0;
}
int cuMemAlloc_v2(char **at, size_t size) {
  CURRENT;
  if (bytes_held + size > bytes_there) return OUT_OF_MEMORY;
  cuMemHostAlloc(at, size);
  allocations++, bytes_held += ((size_t *)*at)[-1] = size;
  return 0;
}
int cuMemFree_v2(size_t *at) {
  CURRENT;
  second_frees += !at[-1], bytes_held -= at[-1], at[-1] = 0;
  return 0;
}
int cuGetErrorName(int error, const char **name) {
  *name = error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT" : "CUDA_ERROR_INVALID_VALUE";
  return 0;
}

int cuDevicePrimaryCtxRetain(void **context) { *context = &primary; return 0; }
int cuCtxGetCurrent(void **context) { *context = contexts[depth]; return 0; }
int cuCtxSetCurrent(void *context) { contexts[depth] = context; return 0; }
int cuCtxPushCurrent_v2(void *context) { contexts[++depth] = context; return 0; }
int cuCtxPopCurrent_v2() { depth--; return 0; }

int cuModuleGetFunction(char **function, void *module, char *name) { *function = strdup(name); return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device) { *device = 0; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "no card"); return 0; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetAttribute(int *value, int which) { *value = which == 75 ? 9 : which == 76 ? 0 : 1 << 20; return 0; }
int cuMemHostGetDevicePointer(void **device, void *host) { *device = host; return 0; }
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { CURRENT; *free = *total = 1 << 22; return 0; }
int cuEventElapsedTime(float *milliseconds) { *milliseconds = 0.5; return 0; }

HANDLE(cuStreamCreate) HANDLE(cuEventCreate) HANDLE(cuModuleLoadDataEx) HANDLE(cuModuleLoadData) HANDLE(cuGraphCreate)
HANDLE(cuGraphAddKernelNode_v2) HANDLE(cuGraphAddEventRecordNode) HANDLE(cuGraphInstantiateWithFlags)
COPY(cuMemcpyAsync) COPY(cuMemcpyHtoDAsync) COPY(cuMemcpyHtoDAsync_v2) COPY(cuMemcpyHtoD_v2) COPY(cuMemcpyDtoH_v2)
COPY(cuMemcpyDtoHAsync_v2) COPY(cuMemcpyDtoDAsync_v2)
IN_CONTEXT(cuCtxSynchronize) IN_CONTEXT(cuStreamSynchronize) IN_CONTEXT(cuGraphLaunch) IN_CONTEXT(cuMemsetD8_v2)
IN_CONTEXT(cuEventRecord) IN_CONTEXT(cuEventSynchronize)
NOTHING(cuInit) NOTHING(cuFuncSetAttribute) NOTHING(cuModuleUnload) NOTHING(cuMemFreeHost) NOTHING(cuEventDestroy_v2)
NOTHING(cuGraphAddDependencies) NOTHING(cuGraphAddDependencies_v2) NOTHING(cuGraphExecKernelNodeSetParams_v2)
NOTHING(cuGraphDestroy) NOTHING(cuGraphExecDestroy)
ALIAS(cuMemAlloc, cuMemAlloc_v2) ALIAS(cuMemAllocManaged, cuMemAlloc_v2) ALIAS(cuMemFree, cuMemFree_v2)
ALIAS(cuGetErrorString, cuGetErrorName)

int cuGetProcAddress(const char *name, void **function) {
  void *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  *function = found ? found : (void *)cuInit;
  return 0;
}
int cuGetProcAddress_v2(const char *name, void **function) { return cuGetProcAddress(name, function); }
