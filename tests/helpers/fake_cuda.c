// Enough of NVIDIA's driver for IREE and anychip to make their calls. Memory is the host's. Copies and fills
// are made, also by a graph's kernels for them, and other kernels do nothing.
// Like the real one, it refuses a thread that has no context, an empty grid, and more memory than it has.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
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
#define FILL(name, type) \
  int name(type *to, type value, size_t count) { CURRENT; while (count--) to[count] = value; return 0; }
#define ALIAS(name, other) int name() __attribute__((alias(#other)));

// A function's handle is its name. `shape` is the grid, the threads and the shared memory.
typedef void Hook(const char *name, unsigned *shape, void **arguments);
Hook *on_launch, *on_graph_node;
int (*count_arguments)(const char *name);  // which the real driver reads from the image

int cuLaunchKernel(char *name, unsigned a, unsigned b, unsigned c, unsigned x, unsigned y, unsigned z, unsigned shared,
                   void *stream, void **arguments) {
  CURRENT;
  if (!a || !b || !c) return INVALID_VALUE;
  unsigned shape[] = {a, b, c, x, y, z, shared};
  if (on_launch) on_launch(name, shape, arguments);
  return 0;
}

// A graph is a chain of nodes, each with a copy of its parameters. An event's node has no name.
typedef struct { char *name; unsigned shape[7]; void **arguments; } Parameters;
typedef struct Node { Parameters given; uint64_t values[64]; struct Node *next; } Node;
typedef struct { Node *first; size_t count; } Graph;

static int moves(const char *name, char *kind, size_t *width) { return sscanf(name, "%4[copyfil]%zu", kind, width) == 2; }

int cuGraphExecKernelNodeSetParams_v2(Graph *graph, Node *node, Parameters *given) {
  char kind[5];
  size_t width;
  if (!given->shape[0] || !given->shape[1] || !given->shape[2]) return INVALID_VALUE;
  int count = moves(given->name, kind, &width) ? 3 : count_arguments ? count_arguments(given->name) : 0;
  for (int n = 0; n < count; n++) node->values[n] = *(uint64_t *)given->arguments[n];
  node->given = *given;
  return 0;
}
int cuGraphCreate(Graph **graph) { CURRENT; *graph = calloc(sizeof(Graph), 1); return 0; }
int cuGraphAddEventRecordNode(Node **node, Graph *graph) {
  *node = calloc(sizeof(Node), 1);
  if (!graph->count++) graph->first = *node;
  return 0;
}
int cuGraphAddKernelNode_v2(Node **node, Graph *graph, void *after, size_t count, Parameters *given) {
  CURRENT;
  cuGraphAddEventRecordNode(node, graph);
  return cuGraphExecKernelNodeSetParams_v2(graph, *node, given);
}
int cuGraphAddDependencies(Graph *graph, Node **from, Node **to) {
  (*from)->next = *to;
  if (graph->first == *to) graph->first = *from;
  return 0;
}
int cuGraphInstantiateWithFlags(Graph **runnable, Graph *graph) {
  CURRENT;
  size_t count = 0;
  for (Node *node = graph->first; node; node = node->next) count++;
  *runnable = graph;
  return count == graph->count ? 0 : INVALID_VALUE;
}
int cuGraphLaunch(Graph *graph) {
  CURRENT;
  for (Node *node = graph->first; node; node = node->next) {
    char kind[5], *name = node->given.name, *target = (char *)node->values[0];
    size_t width, size = node->values[2];
    void *arguments[64];
    for (int n = 0; n < 64; n++) arguments[n] = &node->values[n];
    if (name && moves(name, kind, &width)) {
      int fills = kind[0] == 'f';
      char *source = fills ? arguments[1] : (char *)node->values[1];
      size_t reach = width * node->given.shape[0] * node->given.shape[3];
      if (((uintptr_t)target | (fills ? 0 : (uintptr_t)source) | size) % width || reach < size) return INVALID_VALUE;
      for (size_t at = 0; at < size; at++) target[at] = source[fills ? at % 4 : at];
    } else if (name && on_graph_node) {
      on_graph_node(name, node->given.shape, arguments);
    }
  }
  return 0;
}

// A buffer's size is kept before it, and the previous buffer before that. Its memory is never given back, so that a
// second free can be seen.
static char *_Atomic newest;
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
  ((char **)*at)[-2] = newest, newest = *at;
  return 0;
}
char *allocation_of(char *address, size_t *size) {
  char *at = newest;
  while (at && (address < at || address >= at + (*size = ((size_t *)at)[-1]))) at = ((char **)at)[-2];
  return at;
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

HANDLE(cuStreamCreate) HANDLE(cuEventCreate) HANDLE(cuModuleLoadDataEx) HANDLE(cuModuleLoadData)
FILL(cuMemsetD8Async, uint8_t) FILL(cuMemsetD16Async, uint16_t) FILL(cuMemsetD32Async, uint32_t)
COPY(cuMemcpyAsync) COPY(cuMemcpyHtoDAsync) COPY(cuMemcpyHtoDAsync_v2) COPY(cuMemcpyHtoD_v2) COPY(cuMemcpyDtoH_v2)
COPY(cuMemcpyDtoHAsync_v2) COPY(cuMemcpyDtoDAsync_v2)
IN_CONTEXT(cuCtxSynchronize) IN_CONTEXT(cuStreamSynchronize) IN_CONTEXT(cuMemsetD8_v2)
IN_CONTEXT(cuEventRecord) IN_CONTEXT(cuEventSynchronize)
NOTHING(cuInit) NOTHING(cuFuncSetAttribute) NOTHING(cuModuleUnload) NOTHING(cuMemFreeHost) NOTHING(cuEventDestroy_v2)
NOTHING(cuGraphDestroy) NOTHING(cuGraphExecDestroy)
ALIAS(cuMemAlloc, cuMemAlloc_v2) ALIAS(cuMemAllocManaged, cuMemAlloc_v2) ALIAS(cuMemFree, cuMemFree_v2)
ALIAS(cuGetErrorString, cuGetErrorName) ALIAS(cuGraphAddDependencies_v2, cuGraphAddDependencies)

int cuGetProcAddress(const char *name, void **function) {
  void *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  *function = found ? found : (void *)cuInit;
  return 0;
}
int cuGetProcAddress_v2(const char *name, void **function) { return cuGetProcAddress(name, function); }
