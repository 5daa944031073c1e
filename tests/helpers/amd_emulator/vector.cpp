// The vector unit's arithmetic, in which each lane computes for itself.
#include "dpp.h"
#include "operations.h"

namespace {
// One operation with its operands. A packed or a dual instruction has two, which both read before either writes.
struct Computation {
  struct Result {
    Lanes values;
    u64 lanes, flags;
  };

  const Operation* operation = nullptr;
  vector<Source> sources;
  bool is_reversed = false;  // the first two change places
  std::optional<Dpp> dpp;
  std::optional<Destination> destination;
  vector<std::pair<const Operation*, u64>> modifiers;  // of the result, each with its second operand

  const Operation* flag = nullptr;  // gives each lane's bit of a mask: a carry, or a comparison
  u32 flag_bits = 1;                // those of its result that count as true
  vector<int> flag_registers;

  size_t place_of(size_t source) const { return source < 2 ? source ^ is_reversed : source; }

  void compute(const Wave& wave, Result& result) const {
    Lanes given[MAX_SOURCES];
    for (size_t n = 0; n < sources.size(); n++) sources[n].read(wave, given[place_of(n)]);
    result.lanes = dpp ? dpp->move(given[place_of(0)], wave.exec()) : wave.exec();
    if (flag) {
      flag->apply(given, result.values, wave.lanes);
      u64 flags = 0;
      for (u64 n = 0; n < u64(wave.lanes & ~31); n++) flags |= u64((result.values.lane[n] & flag_bits) != 0) << n;
      result.flags = flags & result.lanes;
    }
    if (operation) operation->apply(given, result.values, wave.lanes);
    for (auto [modifier, operand] : modifiers) {
      given[0] = result.values;
      std::fill_n(given[1].lane, MAX_LANES, operand);
      modifier->apply(given, result.values, wave.lanes);
    }
  }

  void write(Wave& wave, const Result& result) const {
    if (destination) destination->write(wave, result.values, result.lanes);
    for (int first : flag_registers) wave.set_mask(first, result.flags);
  }
};

Step step_of(const Computation& only) {
  return [only](Wave& wave) {
    Computation::Result result;
    only.compute(wave, result);
    only.write(wave, result);
  };
}

Step step_of(const Computation& first, const Computation& second) {
  return [first, second](Wave& wave) {
    Computation::Result results[2];
    first.compute(wave, results[0]), second.compute(wave, results[1]);
    first.write(wave, results[0]), second.write(wave, results[1]);
  };
}

// Sub-dword addressing: "BYTE_2" or "WORD_1".
void select_field(const string& selector, Field& field) {
  if (selector == "DWORD") return;
  int width = selector.starts_with("BYTE") ? 8 : 16;
  field = {width * (selector.back() - '0'), width};
}

void add_sources(Computation& to, Instruction& instruction, const vector<Operand>& operands,
                 const Operation& operation) {
  if (operands.size() != operation.sources.size()) throw Fault("it has an unexpected number of operands");
  for (size_t n = 0; n < operands.size(); n++) {
    Type type = operation.sources[to.place_of(n)];
    Source& source = to.sources.emplace_back(operands[n], type, instruction.item("op_sel", n));
    select_field(instruction.text("src" + std::to_string(n) + "_sel", "DWORD"), source.field);
  }
  to.dpp = Dpp::of(instruction);
}

// "subrev_u32" is "sub_u32", reversed.
string plain_name(Computation& of, string name, const Operand& target, vector<Operand>& sources) {
  name = canonical(name);
  of.is_reversed = name != "brev_b32" && cut(name, "rev");
  return spelt_out(name, target, sources);
}

// Set the operation, with the modifiers that scale and clamp its result.
void set_operation(Computation& to, Instruction& instruction, const string& name) {
  to.operation = &operation(name);
  Type result = to.operation->result;
  string type = "f" + std::to_string(result.bits);
  Operand scale = {.kind = Operand::REAL, .real = f64(instruction.number("mul", 1)) / instruction.number("div", 1)};
  if (scale.real != 1) to.modifiers.emplace_back(&operation("mul_" + type), Source(scale, result).uniform({}));
  if (instruction.has("clamp") && result.is_float) to.modifiers.emplace_back(&operation("clamp_" + type), 0);
  else if (instruction.has("clamp")) to.operation = &operation(name + " clamp");
}

// "cmp_lt_f32", or "cmpx_lt_f32", which also writes EXEC.
Computation comparison(Instruction& instruction, const string& name) {
  const vector<Operand>& operands = instruction.operands;
  size_t start = name.find('_') + 1;
  string predicate = name.substr(start, name.size() - 4 - start), type = name.substr(name.size() - 3);
  Computation made;
  made.flag = &operation((predicate == "class" ? "class_" : "relation_") + type);
  made.flag_bits = predicate == "class" ? ~0u : relations_of(predicate);
  add_sources(made, instruction, {operands.end() - 2, operands.end()}, *made.flag);
  if (operands.size() == 3) made.flag_registers.push_back(operands[0].first);
  if (name.starts_with("cmpx")) made.flag_registers.push_back(EXEC);
  return made;
}

// CDNA's older instructions for 16 bits clear the register's other half.
bool clears_high_half(const Instruction& instruction) {
  bool is_newer = starts_with_any(instruction.name, {"v_fma_", "v_mad_", "v_div_fixup", "v_min3", "v_max3", "v_med3",
                                                     "v_bitop3", "v_add_i16", "v_sub_i16"});
  return instruction.kernel.generation == 9 && (!is_newer || contains(instruction.name, "legacy"));
}

Computation plain(Instruction& instruction, string name) {
  Computation made;
  const Operand& target = instruction.operands[0];
  bool has_flag = contains(name, "_co_") || starts_with_any(name, {"mad_u64", "mad_i64", "div_scale"});
  vector<Operand> sources(instruction.operands.begin() + 1 + has_flag, instruction.operands.end());
  size_t written = sources.size();
  name = plain_name(made, name, target, sources);
  if (name.starts_with("cndmask") && sources.size() == 2) sources.push_back(Operand::scalar(VCC));
  if (name.starts_with("bitop3")) sources.push_back(Operand::constant(instruction.number("bitop3")));
  set_operation(made, instruction, name);
  add_sources(made, instruction, sources, *made.operation);
  if (starts_with_any(name, {"cndmask", "addc_", "subb_"})) made.sources[2] = Source::lane_mask(sources[2]);
  if (has_flag && instruction.operands[1].first != NOWHERE)
    made.flag = &operation(name + " flag"), made.flag_registers = {instruction.operands[1].first};

  Destination destination(target, made.operation->result.bits, instruction.item("op_sel", written));
  destination.preserves = !clears_high_half(instruction);
  if (instruction.has("dst_sel")) {
    string unused = instruction.text("dst_unused", "");
    if (unused == "UNUSED_SEXT") throw Fault(unused + " is not emulated");
    select_field(instruction.text("dst_sel", ""), destination.field);
    destination.preserves = unused == "UNUSED_PRESERVE";
  }
  made.destination = destination;
  return made;
}

// One half of "pk_add_f16" or the like. In 32 bits, the halves are two registers.
Computation packed_half(Instruction& instruction, string name, int half) {
  Operand target = instruction.operands[0];
  vector<Operand> sources(instruction.operands.begin() + 1, instruction.operands.end());
  bool is_wide = name.ends_with("32");
  for (size_t n = 0; n < sources.size(); n++) {
    int part = half && name != "mov_b32" ? instruction.item("op_sel_hi", n, 1) : instruction.item("op_sel", n);
    sources[n].negated = instruction.item(half ? "neg_hi" : "neg_lo", n);
    if (!is_wide) sources[n].half = part;
    else if (sources[n].kind <= Operand::SCALAR) sources[n].first += part;
    else if (part) sources[n].integer >>= 32, sources[n].real = 0;
  }
  if (name == "mov_b32") sources = {sources[half]}, instruction.has("op_sel_hi");
  if (is_wide) target.first += half;
  else target.half = half;
  Computation made;
  name = plain_name(made, name, target, sources);
  set_operation(made, instruction, name);
  add_sources(made, instruction, sources, *made.operation);
  made.destination = Destination(target, made.operation->result.bits);
  return made;
}

// A multiply-add in f32, of which each operand and the result may be an f16.
Computation mixed(Instruction& instruction, const string& name) {
  Computation made;
  set_operation(made, instruction, name == "fma_mix_f32" ? "fma_f32" : "fma_mix_f16");
  for (int n = 0; n < 3; n++) {
    bool is_narrow = instruction.item("op_sel_hi", n);
    Type type = {is_narrow ? 16 : 32, true};
    made.sources.emplace_back(instruction.operands[n + 1], type, instruction.item("op_sel", n)).widens = is_narrow;
  }
  made.destination = Destination(instruction.operands[0], made.operation->result.bits, name == "fma_mixhi_f16");
  return made;
}
}  // namespace

Step decode_vector(Instruction& instruction) {
  string name = instruction.name.substr(2);
  if (name.starts_with("cmp")) return step_of(comparison(instruction, name));
  if (name.starts_with("fma_mix")) return step_of(mixed(instruction, name));
  if (!name.starts_with("pk_")) return step_of(plain(instruction, name));
  return step_of(packed_half(instruction, name.substr(3), 0), packed_half(instruction, name.substr(3), 1));
}

Step decode_dual(Instruction& first, Instruction& second) {
  const size_t prefix = strlen("v_dual_");
  return step_of(plain(first, first.name.substr(prefix)), plain(second, second.name.substr(prefix)));
}
