// The memory of all the devices. It starts as NaNs, addresses are never used twice, and every access is checked.
#pragma once

#include "base.h"

constexpr u8 POISON = 0xFF;  // a NaN in every float type, and -1 as an index
constexpr int HOST = -1;     // in place of a device, for memory that all of them may use

struct Allocation {
  u64 start = 0, size = 0;
  int device = HOST;

  bool holds(u64 address, u64 length) const { return address - start < size && length <= start + size - address; }
};

namespace memory {
u8* allocate(u64 size, int device);
void add(const Allocation& allocation);  // memory that the host owns
Allocation release(const void* start);
Allocation find(u64 address, u64 length);  // or a Fault
void check_if_ours(const void* address, u64 length);  // a copy's other side may be any memory of the host's
}  // namespace memory
