// The state of one wavefront.
#pragma once

#include <span>

#include "instruction.h"
#include "memory.h"

constexpr int MAX_LANES = 64;

struct alignas(64) VectorRegister {
  u32 lane[MAX_LANES];
};

struct Wave {
  enum State { RUNNING, AT_BARRIER, ENDED } state;
  int lanes, device;
  u64 pc;  // while an instruction runs, that of the next
  bool scc;
  u32 s[NOWHERE + 2];
  vector<VectorRegister> v;
  std::span<u8> shared;  // its workgroup's
  vector<u8> scratch;    // each lane's, one after another
  Allocation recent;     // where it last loaded or stored

  u64 pair(int first) const { return read_as<u64>(&s[first]); }
  u64 mask(int first) const { return lanes == 64 ? pair(first) : s[first]; }
  void set_mask(int first, u64 bits) { memcpy(&s[first], &bits, lanes / 8); }
  u64 exec() const { return mask(EXEC); }
  bool is_whole() const { return exec() == low_bits(lanes); }

  u8* global(u64 address, u64 length) {
    if (!recent.holds(address, length)) {
      recent = memory::find(address, length);
      if (recent.device != HOST && recent.device != device) throw Fault("an access to another device's memory");
    }
    return reinterpret_cast<u8*>(address);
  }
};

template <class F> void for_each_lane(u64 mask, F visit) {
  for (; mask; mask &= mask - 1) visit(__builtin_ctzll(mask));
}

// Each kind of instruction has a file of its own. These two give no step for an instruction of another kind.
Step decode_matrix(Instruction& instruction);
Step decode_cross_lane(Instruction& instruction);

Step decode_scalar(Instruction& instruction);
Step decode_vector(Instruction& instruction);
Step decode_dual(Instruction& first, Instruction& second);
Step decode_transfer(Instruction& instruction);
