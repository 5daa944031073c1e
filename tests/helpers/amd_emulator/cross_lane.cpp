// Instructions that move values between a wave's lanes.
#include "operands.h"

namespace {
// Each active lane gets the value of lane `origin(wave, lane)`. One that is off gives zero, unless `reads_inactive`.
template <class F> Step gather(const Operand& to, const Operand& from, bool reads_inactive, F origin) {
  return [=](Wave& wave) {
    VectorRegister result = wave.v[to.first];
    u64 readable = reads_inactive ? ~0ull : wave.exec();
    for_each_lane(wave.exec(), [&](int lane) {
      int other = origin(wave, lane) & (wave.lanes - 1);
      result.lane[lane] = readable >> other & 1 ? wave.v[from.first].lane[other] : 0;
    });
    wave.v[to.first] = result;
  };
}

Step swizzle(Instruction& instruction) {
  u32 pattern = u16(instruction.first_word);
  instruction.has("offset");  // which spells the pattern out
  if (pattern >= 0xC000) throw Fault("this kind of swizzle is not emulated");
  return gather(instruction.operands[0], instruction.operands[1], false, [pattern](const Wave&, int lane) {
    if (pattern >> 15) return (lane & ~3) | (pattern >> lane % 4 * 2 & 3);
    return (lane & 32) | (((lane & pattern & 31) | (pattern >> 5 & 31)) ^ (pattern >> 10 & 31));
  });
}

// Each lane has four bits that pick a lane of its own row of 16, or of the other row.
Step permute_rows(Instruction& instruction, int other_row) {
  auto& operands = instruction.operands;
  Source low(operands[2], {32}), high(operands[3], {32});
  Step step = gather(operands[0], operands[1], true, [=](const Wave& wave, int lane) {
    return ((lane & ~15) ^ other_row) | ((high.uniform(wave) << 32 | low.uniform(wave)) >> lane % 16 * 4 & 15);
  });
  return [step, reads_inactive = instruction.item("op_sel", 0)](Wave& wave) {
    if (!reads_inactive && wave.exec() && !wave.is_whole()) throw Fault("lanes that are off are not emulated here");
    step(wave);
  };
}

// The odd groups of `size` lanes in one register change places with the even groups in another.
Step swap_groups(int first, int second, int size) {
  return [=](Wave& wave) {
    for_each_lane(wave.exec(), [&](int lane) {
      if (lane & size) std::swap(wave.v[first].lane[lane], wave.v[second].lane[lane - size]);
    });
  };
}

Step swap_registers(const Operand& first, const Operand& second, int bits) {
  return [a = Source(first, {bits}), b = Source(second, {bits}), to_a = Destination(first, bits),
          to_b = Destination(second, bits)](Wave& wave) {
    Lanes of_a, of_b;
    a.read(wave, of_a), b.read(wave, of_b);
    to_a.write(wave, of_b, wave.exec()), to_b.write(wave, of_a, wave.exec());
  };
}

// Each lane counts the bits below its own in one half of a mask.
Step count_below(const vector<Operand>& operands, int shift) {
  return [mask = Source(operands[1], {32}), start = Source(operands[2], {32}), to = Destination(operands[0], 32),
          shift](Wave& wave) {
    Lanes masks, counts;
    mask.read(wave, masks), start.read(wave, counts);
    for (int n = 0; n < wave.lanes; n++) counts.lane[n] += __builtin_popcountll(masks.lane[n] << shift & low_bits(n));
    to.write(wave, counts, wave.exec());
  };
}
}  // namespace

Step decode_cross_lane(Instruction& instruction) {
  const string& name = instruction.name;
  const vector<Operand>& operands = instruction.operands;
  if (operands.size() < 2) return nullptr;
  int to = operands[0].first, from = operands[1].first;
  if (name == "v_readfirstlane_b32")
    return [=](Wave& wave) { wave.s[to] = wave.v[from].lane[wave.exec() ? __builtin_ctzll(wave.exec()) : 0]; };
  if (name == "v_readlane_b32")
    return [=, lane = Source(operands[2], {32})](Wave& wave) {
      wave.s[to] = wave.v[from].lane[lane.uniform(wave) % wave.lanes];
    };
  if (name == "v_writelane_b32")
    return [=, value = Source(operands[1], {32}), lane = Source(operands[2], {32})](Wave& wave) {
      wave.v[to].lane[lane.uniform(wave) % wave.lanes] = value.uniform(wave);
    };
  if (name == "ds_bpermute_b32")
    return gather(operands[0], operands[2], false, [from, offset = instruction.number("offset")](Wave& wave, int lane) {
      return (wave.v[from].lane[lane] + offset) / 4;
    });
  if (name == "ds_swizzle_b32") return swizzle(instruction);
  if (name == "v_permlane16_b32") return permute_rows(instruction, 0);
  if (name == "v_permlanex16_b32") return permute_rows(instruction, 16);
  if (name == "v_permlane16_swap_b32") return swap_groups(to, from, 16);
  if (name == "v_permlane32_swap_b32") return swap_groups(to, from, 32);
  if (name.starts_with("v_swap_b")) return swap_registers(operands[0], operands[1], std::stoi(name.substr(8)));
  if (name == "v_mbcnt_lo_u32_b32") return count_below(operands, 0);
  if (name == "v_mbcnt_hi_u32_b32") return count_below(operands, 32);
  return nullptr;
}
