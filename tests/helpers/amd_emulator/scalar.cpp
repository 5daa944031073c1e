// The scalar unit: arithmetic on values that a wave's lanes share, and control flow.
#include "operations.h"

namespace {
const Operand SCC = {.kind = Operand::SCC};

// An operation on its operands, as a function of the wave.
auto evaluator(const Operation& operation, const vector<Operand>& operands) {
  if (operands.size() != operation.sources.size()) throw Fault("it has an unexpected number of operands");
  vector<Source> sources;
  for (size_t n = 0; n < operands.size(); n++) sources.emplace_back(operands[n], operation.sources[n]);
  return [apply = operation.apply, sources](const Wave& wave) {
    Lanes given[MAX_SOURCES], result;
    for (size_t n = 0; n < sources.size(); n++) std::fill_n(given[n].lane, 8, sources[n].uniform(wave));
    apply(given, result, 1);
    return result.lane[0];
  };
}

Step branch(const Instruction& instruction) {
  static const std::map<string, bool (*)(const Wave&)> conditions = {
      {"s_branch", [](const Wave&) { return true; }},
      {"s_cbranch_scc0", [](const Wave& wave) { return !wave.scc; }},
      {"s_cbranch_scc1", [](const Wave& wave) { return wave.scc; }},
      {"s_cbranch_vccz", [](const Wave& wave) { return !wave.mask(VCC); }},
      {"s_cbranch_vccnz", [](const Wave& wave) { return bool(wave.mask(VCC)); }},
      {"s_cbranch_execz", [](const Wave& wave) { return !wave.exec(); }},
      {"s_cbranch_execnz", [](const Wave& wave) { return bool(wave.exec()); }}};
  return [holds = conditions.at(instruction.name), distance = 4 * i16(instruction.first_word)](Wave& wave) {
    if (holds(wave)) wave.pc += distance;
  };
}

// "cmp_lt_i32" and "bitcmp1_b32".
Step comparison(const string& name, const vector<Operand>& operands) {
  string type = name.substr(name.size() - 3);
  if (name.starts_with("bitcmp"))
    return [shifted = evaluator(operation("lshr_" + type), operands), wanted = name[6] == '1'](Wave& wave) {
      wave.scc = (shifted(wave) & 1) == wanted;
    };
  u32 wanted = relations_of(name.substr(4, name.size() - 8));
  return [relation = evaluator(operation("relation_" + type), operands), wanted](Wave& wave) {
    wave.scc = relation(wave) & wanted;
  };
}

Step save_exec(const string& name, const vector<Operand>& operands) {
  auto combined = evaluator(operation(canonical(name)), {operands[1], Operand::scalar(EXEC)});
  return [combined, saved = operands[0].first](Wave& wave) {
    u64 exec = combined(wave);
    wave.set_mask(saved, wave.exec());
    wave.set_mask(EXEC, exec);
    wave.scc = exec;
  };
}

Step arithmetic(string name, const vector<Operand>& operands, bool sets_scc) {
  vector<Operand> sources(operands.begin() + 1, operands.end());
  name = spelt_out(name, operands[0], sources);
  if (starts_with_any(name, {"addc_", "subb_", "select_"})) sources.push_back(SCC);
  if (name.starts_with("lshl") && isdigit(name[4])) {  // "lshl2_add_u32"
    sources.insert(sources.begin() + 1, Operand::constant(name[4] - '0'));
    name = "lshl_add_u32";
  }
  const Operation& own = operation(name.starts_with("bfe_") ? "scalar " + name : name);
  auto value = evaluator(own, sources);
  Destination destination(operands[0], own.result.bits);
  if (const Operation* flag = sets_scc ? find_operation(name + " flag") : nullptr)
    return [value, destination, scc = evaluator(*flag, sources)](Wave& wave) {
      u64 result = value(wave);
      wave.scc = scc(wave);
      destination.write(wave, result);
    };
  bool tells_nonzero = sets_scc && starts_with_any(name, {"and", "or", "xor", "nand", "nor", "xnor", "not_", "lsh",
                                                          "ashr", "bfe", "abs", "bcnt"});
  return [value, destination, tells_nonzero](Wave& wave) {
    u64 result = value(wave);
    if (tells_nonzero) wave.scc = result;
    destination.write(wave, result);
  };
}
}  // namespace

Step decode_scalar(Instruction& instruction) {
  vector<Operand>& operands = instruction.operands;
  if (instruction.name.starts_with("v_s_")) return arithmetic(instruction.name.substr(4), operands, false);
  string name = canonical(instruction.name.substr(2));
  if (name == "endpgm") return [](Wave& wave) { wave.state = Wave::ENDED; };
  if (name == "barrier" || name == "barrier_wait") return [](Wave& wave) { wave.state = Wave::AT_BARRIER; };
  if (contains(name, "branch")) return branch(instruction);
  if (name == "getpc_b64") return [to = Destination(operands[0], 64)](Wave& wave) { to.write(wave, wave.pc); };
  if (name == "setpc_b64") return [from = operands[0].first](Wave& wave) { wave.pc = wave.pair(from); };
  if (cut(name, "_saveexec")) return save_exec(name, operands);

  if (starts_with_any(name, {"movk_", "addk_", "mulk_", "cmpk_"})) {  // with a constant of 16 bits
    name.erase(3, 1);
    operands[1] = Operand::constant(name.ends_with("i32") ? i16(instruction.first_word) : u16(instruction.first_word));
    if (name == "mov_i32") name = "mov_b32";
    else if (!name.starts_with("cmp")) operands.insert(operands.begin(), Operand(operands[0]));
  }
  return starts_with_any(name, {"cmp_", "bitcmp"}) ? comparison(name, operands) : arithmetic(name, operands, true);
}
