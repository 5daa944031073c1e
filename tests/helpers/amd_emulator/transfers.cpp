// Loads and stores, in global, shared and scratch memory. They all end at once, so no wait is ever needed.
#include "operands.h"

namespace {
enum Space { GLOBAL, BUFFER, SHARED, SCRATCH };

// What the end of a name says, as in "dwordx4", "b128", "sbyte" or "u16_d16_hi".
struct Width {
  int bytes;
  bool is_signed, is_half, is_high;  // a half leaves the rest of its register

  explicit Width(string name) {
    is_high = cut(name, "_hi"), is_half = cut(name, "d16");
    std::erase(name, '_');
    is_signed = name[0] == 'i' || name == "sbyte" || name == "sshort";
    if (name.starts_with("dword")) bytes = name == "dword" ? 4 : 4 * std::stoi(name.substr(6));
    else if (name.ends_with("byte") || name.ends_with("short")) bytes = name.ends_with("byte") ? 1 : 2;
    else if (isdigit(name[1]) && isdigit(name.back()) && name.size() <= 4) bytes = std::stoi(name.substr(1)) / 8;
    else throw Fault("this kind of access is not emulated");
  }

  u32 extended(u32 value) const { return is_signed ? sign_extended(value, 8 * bytes) : value; }
};

u8* within(std::span<u8> block, u64 offset, int bytes, const char* name) {
  if (offset > block.size() || bytes > block.size() - offset)
    throw Fault("a stray access to byte " + std::to_string(offset) + " in " + name);
  return &block[offset];
}

struct Transfer {
  Space space;
  bool is_load;
  Width width;
  Source own, shared;  // the parts of the address: each lane's, and the wave's
  int resource = 0;    // the scalar registers that describe a buffer
  struct Part {
    int first;  // register
    i64 offset;
  };
  vector<Part> parts;          // shared memory has instructions with two
  bool keeps_other_half = true;

  // Where these bytes are. Past a buffer's stated end they are nowhere: that is how code masks an access.
  u8* locate(Wave& wave, int lane, u64 offset, int bytes) const {
    if (space == GLOBAL) return wave.global(offset, bytes);
    if (space == SHARED) return within(wave.shared, u32(offset), bytes, "shared memory");
    if (space == SCRATCH || wave.s[resource + 3] >> 23 & 1) {  // CDNA 2 has scratch in a buffer that adds the lane
      size_t each = wave.scratch.size() / wave.lanes;
      return within({wave.scratch.data() + lane * each, each}, u32(offset), bytes, "scratch memory");
    }
    if (offset + bytes > wave.s[resource + 2]) return nullptr;
    return wave.global((wave.pair(resource) & low_bits(48)) + offset, bytes);
  }

  u32 loaded(const u8* place, u32 old) const {
    if (width.bytes >= 4) return place ? read_as<u32>(place) : 0;
    u32 value = width.extended(!place ? 0 : width.bytes == 2 ? read_as<u16>(place) : *place);
    if (!width.is_half) return value;
    old = keeps_other_half ? old : 0;
    return width.is_high ? value << 16 | u16(old) : u16(value) | (old & 0xFFFF0000);
  }

  void operator()(Wave& wave) const {
    Lanes offsets;
    own.read(wave, offsets);
    const u64 base = shared.uniform(wave);
    const int words = (width.bytes + 3) / 4, piece = std::min(width.bytes, 4);
    for (const Part& part : parts)
      for_each_lane(wave.exec(), [&](int lane) {
        u64 offset = base + offsets.lane[lane] + part.offset;
        u8* whole = locate(wave, lane, offset, width.bytes);
        for (int n = 0; n < words; n++) {
          u8* place = whole ? whole + 4 * n : locate(wave, lane, offset + 4 * n, piece);
          u32& value = wave.v[part.first + n].lane[lane];
          if (is_load) value = loaded(place, value);
          else if (place && piece == 4) memcpy(place, &value, 4);
          else if (place) memcpy(place, (u8*)&value + 2 * width.is_high, piece);
        }
      });
  }
};

Source address(const Operand& operand) { return Source(operand, {32 * operand.count}); }

// CDNA 4 can transpose as it loads: 16 lanes read rows of 16 elements, and each gets a column.
Step transposing(const Transfer& load, int bytes) {
  return [load, bytes, first = load.parts[0].first](Wave& wave) {
    if (!wave.is_whole()) throw Fault("a transposing load runs while some lanes are off");
    load(wave);
    u32 rows[MAX_LANES][2];
    for (int lane = 0; lane < MAX_LANES; lane++)
      for (int n : {0, 1}) rows[lane][n] = wave.v[first + n].lane[lane];
    for (int lane = 0; lane < MAX_LANES; lane++) {
      u8 column[8], *tile = (u8*)rows[lane & ~15];
      for (int row = 0; row < 8 / bytes; row++)
        memcpy(column + row * bytes, tile + (row * 16 + lane % 16) * bytes, bytes);
      for (int n : {0, 1}) wave.v[first + n].lane[lane] = read_as<u32>(column + 4 * n);
    }
  };
}

Step in_shared_memory(Instruction& instruction, bool is_load, string rest) {
  auto& operands = instruction.operands;
  int transposed = cut(rest, "_tr_b16") ? 2 : cut(rest, "_tr_b8") ? 1 : 0;
  bool is_pair = rest.starts_with("2") ? cut(rest, "2") : cut(rest, "_2addr");
  int stride = cut(rest, "st64") || cut(rest, "_stride64") ? 64 : 1;
  Transfer made{SHARED, is_load, Width(rest), address(operands[is_load]), address({})};
  made.keeps_other_half = instruction.kernel.generation > 9;
  if (!is_pair) made.parts = {{operands[!is_load].first, instruction.number("offset")}};
  for (int n = 0; n < 2 * is_pair; n++) {
    int first = is_load ? operands[0].first + n * made.width.bytes / 4 : operands[1 + n].first;
    made.parts.push_back({first, instruction.number("offset" + std::to_string(n)) * stride * made.width.bytes});
  }
  return transposed ? transposing(made, transposed) : made;
}

Step scalar_load(Instruction& instruction, Width width) {
  auto& operands = instruction.operands;
  Source added(operands[2], {operands[2].kind == Operand::SCALAR ? 32 : 64});
  return [=, to = operands[0].first, base = operands[1].first, offset = instruction.number("offset")](Wave& wave) {
    u64 address = (wave.pair(base) + added.uniform(wave) + offset) & -std::min(width.bytes, 4);
    wave.global(address, std::max(width.bytes - 3, 1));  // LLVM may load the whole word that a byte is in
    u32 words[16] = {};
    memcpy(words, reinterpret_cast<u8*>(address), width.bytes);
    words[0] = width.extended(words[0]);
    std::copy_n(words, (width.bytes + 3) / 4, &wave.s[to]);
  };
}
}  // namespace

Step decode_transfer(Instruction& instruction) {
  for (const char* hint : {"glc", "slc", "dlc", "nt", "sc0", "sc1", "th", "scope", "offen"}) instruction.has(hint);
  auto& operands = instruction.operands;
  string space = instruction.name.substr(0, instruction.name.find('_')), rest = instruction.name.substr(space.size());
  bool is_load = cut(rest, "_load") || cut(rest, "_read");
  if (!is_load && !cut(rest, "_store") && !cut(rest, "_write")) throw Fault("it is not emulated");
  if (space == "s") return scalar_load(instruction, Width(rest));
  if (space == "ds") return in_shared_memory(instruction, is_load, rest);

  bool is_buffer = space == "buffer", data_is_first = is_load || is_buffer;
  Transfer made{is_buffer ? BUFFER : space == "scratch" ? SCRATCH : GLOBAL, is_load, Width(rest),
                address(operands[data_is_first]), address(operands.size() > 2 ? operands.back() : Operand())};
  if (is_buffer) made.resource = operands[2].first;
  made.parts = {{operands[!data_is_first].first, instruction.number("offset")}};
  made.keeps_other_half = instruction.kernel.generation > 9;  // CDNA's error correction writes whole registers
  return made;
}
