// Data-parallel primitives: the modifiers that make a vector instruction take its first operand from another lane.
#pragma once

#include <optional>

#include "operands.h"

class Dpp {
 public:
  static std::optional<Dpp> of(Instruction& instruction) {
    if (!instruction.has("row_mask") && !instruction.has("dpp8")) return std::nullopt;
    Dpp dpp;
    dpp.zeroes = instruction.has("bound_ctrl") || instruction.has("dpp8");
    dpp.reads_inactive = instruction.number("fi");
    int rows = instruction.number("row_mask", 15), banks = instruction.number("bank_mask", 15);
    for (int lane = 0; lane < instruction.kernel.lanes; lane++) {
      dpp.origins[lane] = origin_of(lane, instruction);
      dpp.enabled |= u64(rows >> lane / 16 & banks >> lane / 4 % 4 & 1) << lane;
    }
    return dpp;
  }

  // Move the values, and give the lanes that will be written.
  u64 move(Lanes& values, u64 exec) const {
    const Lanes before = values;
    u64 written = exec & enabled;
    for_each_lane(written, [&](int lane) {
      bool exists = origins[lane] != NONE && (reads_inactive || exec >> origins[lane] & 1);
      values.lane[lane] = exists ? before.lane[origins[lane]] : 0;
      if (!exists && !zeroes) written &= ~(1ull << lane);
    });
    return written;
  }

 private:
  static constexpr int NONE = -1;

  static int origin_of(int lane, Instruction& its) {
    int row = lane & ~15, column = lane & 15;
    if (its.has("quad_perm")) return (lane & ~3) + its.item("quad_perm", lane & 3);
    if (its.has("dpp8")) return (lane & ~7) + its.item("dpp8", lane & 7);
    if (int n = its.number("row_shl")) return column + n < 16 ? lane + n : NONE;
    if (int n = its.number("row_shr")) return column >= n ? lane - n : NONE;
    if (int n = its.number("row_ror")) return row + ((column - n) & 15);
    if (its.has("row_mirror")) return lane ^ 15;
    if (its.has("row_half_mirror")) return lane ^ 7;
    if (its.has("row_xmask")) return lane ^ its.number("row_xmask");
    if (its.has("row_share")) return row + its.number("row_share");
    if (its.has("row_newbcast")) return row + its.number("row_newbcast");
    if (its.number("row_bcast") == 15) return row ? row - 1 : NONE;
    if (its.number("row_bcast") == 31) return lane >= 32 ? 31 : NONE;
    throw Fault("this kind of DPP is not emulated");
  }

  i8 origins[MAX_LANES];
  u64 enabled = 0;
  bool zeroes, reads_inactive;
};
