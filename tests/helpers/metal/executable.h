// The shaders as an executable library of IREE's CPU driver, in version 6 of that interface.
#pragma once
#include "threadgroup.h"

namespace emulator {

struct DispatchState {
  uint size_x, size_y;
  ushort size_z, constant_count;
  uint count_x, count_y;
  ushort count_z;
  uchar concurrency, binding_count;
  const uint *constants;
  char *const *bindings;
  const size_t *binding_bytes;
};

struct WorkgroupState {
  uint x, y;
  ushort z;
};

struct Attributes {
  ulong flags;
  ushort local_memory_pages;
  uchar constant_count, binding_count;
  uint size_x, size_y;
  ushort size_z, parameter_count;
  ulong reserved[5];
};

struct Header {
  uint version = 6;
  const char *name = "metal";
  uint features, sanitizer;
};

using Dispatch = int (*)(const void *, const DispatchState *, const WorkgroupState *);

struct Library {
  const Header *header;
  const void *imports[2];
  uint export_count;
  const Dispatch *functions;
  const Attributes *attributes;
  const void *parameters, *occupancy;
  const char *const *names;
  const void *unused[7];
};

// One threadgroup of a dispatch. A fault is printed, and fails the call.
[[gnu::noinline]] inline int dispatch(const char *name, Shader shader, bool has_barriers, metal::uint3 size,
                                      const DispatchState *state, const WorkgroupState *group) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  Buffer<char> buffers[64];
  for (uint n = 0; n < state->binding_count; n++) buffers[n] = {state->bindings[n], state->binding_bytes[n]};
  metal::uint3 counts(state->count_x, state->count_y, state->count_z), position(group->x, group->y, group->z);
  pthread_mutex_lock(&lock);
  fault = nullptr;
  run(shader, has_barriers, {buffers, state->constants, counts, position, size});
  const char *found = fault;
  pthread_mutex_unlock(&lock);
  if (found) fprintf(stderr, "%s has %s\n", name, found);
  return found != nullptr;
}

}  // namespace emulator
