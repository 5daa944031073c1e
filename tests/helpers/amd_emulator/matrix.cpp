// MFMA and WMMA: D = A B + C for square tiles that are spread over a whole wave. One instruction's sums are exact here.
#include "operands.h"

namespace {
constexpr int MAX_SIDE = 32, MAX_DEPTH = 64;
using Factor = f64[MAX_DEPTH][MAX_SIDE];  // by depth, and then by the row of A or the column of B

struct Element {
  int bits;
  f64 (*value)(u32 bits);
};

Element element_of(const string& type, bool is_signed) {
  if (type == "f32") return {32, [](u32 x) -> f64 { return from_bits<f32>(x); }};
  if (type == "f16") return {16, [](u32 x) -> f64 { return f32(from_bits<f16>(x)); }};
  if (type == "bf16" || type == "bf16_1k") return {16, [](u32 x) -> f64 { return from_bf16(x); }};
  if (type == "i8" || (type == "iu8" && is_signed)) return {8, [](u32 x) -> f64 { return i8(x); }};
  if (type == "iu8") return {8, [](u32 x) -> f64 { return u8(x); }};
  throw Fault("products of " + type + " are not emulated");
}

struct Product {
  int side, depth, generation;
  bool is_integer;
  Element elements[2];
  Operand d, a, b;
  Source c;

  // A lane holds a run of one row. On RDNA 3 that is the whole row, and both halves of the wave must have it.
  void unpack(const Wave& wave, const Operand& operand, Element element, Factor& factor) const {
    int each = 32 / element.bits, run = operand.count * each;
    for (int r = 0; r < operand.count; r++) {
      const u32* words = wave.v[operand.first + r].lane;
      if (generation == 11 && memcmp(words, words + 16, 16 * 4)) throw Fault("the halves of a WMMA operand differ");
      for (int group = 0; group < depth / run; group++)
        for (int n = 0; n < each; n++)
          for (int row = 0; row < side; row++)
            factor[group * run + r * each + n][row] = element.value(words[group * side + row] >> n * element.bits);
    }
  }

  // The row of D that register `r` has in a group of `side` lanes.
  int row_of(int r, int group) const {
    if (generation == 11) return 2 * r + group;
    if (generation == 12) return r + 8 * group;
    return r / 4 * 8 + group * 4 + r % 4;
  }

  void operator()(Wave& wave) const {
    if (!wave.exec()) return;
    if (!wave.is_whole()) throw Fault("a matrix instruction runs while some lanes are off");
    Factor left, right;
    unpack(wave, a, elements[0], left), unpack(wave, b, elements[1], right);
    u32 constant = c.operand.kind == Operand::VECTOR ? 0 : c.uniform(wave);
    VectorRegister result[16];
    for (int r = 0; r < d.count; r++)
      for (int first = 0; first < wave.lanes; first += 16) {
        f64 sums[16] = {};
        int row = row_of(r, first / side), column = first % side;
        for (int k = 0; k < depth; k++)
          for (int n = 0; n < 16; n++) sums[n] += left[k][row] * right[k][column + n];
        for (int n = 0; n < 16; n++) {
          u32 old = c.operand.kind == Operand::VECTOR ? wave.v[c.operand.first + r].lane[first + n] : constant;
          result[r].lane[first + n] = is_integer ? old + i32(sums[n]) : bits_of(f32(from_bits<f32>(old) + sums[n]));
        }
      }
    std::copy_n(result, d.count, &wave.v[d.first]);
  }
};
}  // namespace

// "v_mfma_f32_32x32x8_f16". CDNA 2 leaves out the last underscore.
Step decode_matrix(Instruction& instruction) {
  if (!starts_with_any(instruction.name, {"v_mfma", "v_wmma"})) return nullptr;
  auto& operands = instruction.operands;
  int rows = 0, columns = 0, depth = 0;
  char result[4] = "", rest[16] = "";
  sscanf(instruction.name.c_str() + strlen("v_mfma_"), "%3s_%dx%dx%d%15s", result, &rows, &columns, &depth, rest);
  bool is_one_tile = rows == columns && operands[0].count * instruction.kernel.lanes == rows * columns;
  if (!is_one_tile || !string(result).ends_with("32") || depth > MAX_DEPTH) throw Fault("this product is not emulated");
  string type = rest + (rest[0] == '_');
  auto element = [&](int n) { return element_of(type, type == "iu8" && instruction.item("neg_lo", n)); };
  return Product{rows,        depth,       instruction.kernel.generation, result[0] == 'i', {element(0), element(1)},
                 operands[0], operands[1], operands[2],                   Source(operands[3], {32})};
}
