// A threadgroup's memory and threads. Each thread is a fiber, which runs until it reaches a barrier.
#pragma once
#include <pthread.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "library.h"

namespace emulator {

constexpr size_t SHARED_BYTES = 32 << 10, MAX_THREADS = 1024, STACK_BYTES = 256 << 10;

inline const char *fault;  // what the current threadgroup did wrong
alignas(64) inline char shared_memory[SHARED_BYTES], nowhere[SHARED_BYTES];

[[gnu::noinline, gnu::cold]] inline void *stray(const char *what) {
  fault = what;
  return nowhere;
}

// A bound buffer. Metal does not check accesses, so a stray one is a fault.
template <class T> struct Buffer {
  T *data;
  size_t bytes;
  [[gnu::noinline]] T &operator[](uint n) const {
    return *(T *)(n < bytes / sizeof(T) ? data + n : stray("an access outside a buffer"));
  }
};

template <class T, size_t N> struct Array {
  T elements[N];
  [[gnu::noinline]] T &operator[](uint n) const {
    return *(T *)(n < N ? elements + n : stray("an access outside an array"));
  }
};

// The next variable in shared memory. Every thread declares the same ones in the same order.
template <class T> T &shared(size_t &used) {
  size_t start = used;
  used += (sizeof(T) + 15) / 16 * 16;
  return *(T *)(used <= SHARED_BYTES ? shared_memory + start : stray("more than 32 KB of shared memory"));
}

struct Thread {
  Buffer<char> *buffers;
  const uint *constants;
  metal::uint3 threadgroups_per_grid, threadgroup_position_in_grid;
  metal::uint3 threads_per_threadgroup, thread_position_in_threadgroup, thread_position_in_grid;
  uint thread_index_in_threadgroup;
};
using Shader = void (*)(const Thread &);

struct Fiber {
  jmp_buf state;
  bool exists, waiting;
  Shader shader;
  Thread thread;
};
inline Fiber fibers[MAX_THREADS], *current;
inline jmp_buf scheduler;

// `swapcontext` would make a system call each time, so it only starts a fiber.
[[gnu::noinline]] inline void transfer(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

inline void fiber_main() {
  for (;;) {
    transfer(current->state, scheduler);
    current->shader(current->thread);
  }
}

[[gnu::noinline]] inline void start(Fiber &fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK_BYTES), context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber_main, 0);
  fiber.exists = true, current = &fiber;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Run a threadgroup. `thread` has all but the positions.
inline void run(Shader shader, bool has_barriers, Thread thread) {
  metal::uint3 size = thread.threads_per_threadgroup;
  uint count = size.x * size.y * size.z;
  if (has_barriers) memset(shared_memory, 0xff, SHARED_BYTES);  // NaNs, for whoever reads before it is written
  for (uint n = 0; n < count; n++) {
    thread.thread_index_in_threadgroup = n;
    thread.thread_position_in_threadgroup = {n % size.x, n / size.x % size.y, n / size.x / size.y};
    thread.thread_position_in_grid = thread.threadgroup_position_in_grid * size + thread.thread_position_in_threadgroup;
    if (!has_barriers) {
      shader(thread);
      continue;
    }
    if (!fibers[n].exists) start(fibers[n]);
    fibers[n].shader = shader, fibers[n].thread = thread, fibers[n].waiting = true;
  }
  for (uint waiting = has_barriers ? count : 0; waiting;) {
    waiting = 0;
    for (current = fibers; current < fibers + count; current++) {
      if (!current->waiting) continue;
      current->waiting = false;
      transfer(scheduler, current->state);
      waiting += current->waiting;
    }
    if (waiting && waiting < count) fault = "a barrier that some threads never reach";
  }
}

}  // namespace emulator

namespace metal {

struct mem_flags {
  enum { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };
};

[[gnu::noipa]] inline void threadgroup_barrier(int) {
  emulator::current->waiting = true;
  emulator::transfer(emulator::current->state, emulator::scheduler);
}

}  // namespace metal
