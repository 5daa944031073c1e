#include "memory.h"

#include <sys/mman.h>

#include <map>
#include <mutex>

namespace {
constexpr u64 ARENA = 1ull << 39, GAP = 1 << 16;  // bytes of address space, and between two allocations

u8* const arena = (u8*)mmap(nullptr, ARENA, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
u64 used = GAP;
std::mutex lock;
auto& allocations = *new std::map<u64, Allocation>;  // IREE's threads may still free memory as the process ends

bool is_ours(u64 address) { return address - u64(arena) < ARENA; }
}  // namespace

u8* memory::allocate(u64 size, int device) {
  std::lock_guard guard(lock);
  if (arena == MAP_FAILED || size > ARENA - used - 2 * GAP) throw Fault("the emulator has no address space left");
  u8* start = arena + used;
  used += (size / GAP + 2) * GAP;
  memset(start, POISON, size);
  allocations[u64(start)] = {u64(start), size, device};
  return start;
}

void memory::add(const Allocation& allocation) {
  std::lock_guard guard(lock);
  if (!allocations.emplace(allocation.start, allocation).second) throw Fault("memory is registered twice");
}

Allocation memory::release(const void* start) {
  std::lock_guard guard(lock);
  auto found = allocations.extract(u64(start));
  if (!found) throw Fault(hex(u64(start)) + " is freed, but is not allocated");
  if (is_ours(u64(start))) madvise(const_cast<void*>(start), found.mapped().size, MADV_DONTNEED);
  return found.mapped();
}

Allocation memory::find(u64 address, u64 length) {
  std::lock_guard guard(lock);
  auto after = allocations.upper_bound(address);
  Allocation before = after == allocations.begin() ? Allocation() : std::prev(after)->second;
  if (before.holds(address, length)) return before;
  string message = "a stray access to " + std::to_string(length) + " bytes at " + hex(address);
  if (u64 offset = address - before.start; offset < before.size + GAP)
    message += ", which is byte " + std::to_string(offset) + " of an allocation of " + std::to_string(before.size);
  throw Fault(message);
}

void memory::check_if_ours(const void* address, u64 length) {
  if (length && is_ours(u64(address))) find(u64(address), length);
}
