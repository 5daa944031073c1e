#include "operations.h"

u32 relations_of(const string& predicate) {
  static const std::map<string, u32> known = {
      {"lt", LESS},           {"eq", EQUAL},          {"gt", GREATER},  {"le", LESS | EQUAL}, {"ge", GREATER | EQUAL},
      {"lg", LESS | GREATER}, {"ne", LESS | GREATER}, {"u", UNORDERED}, {"o", LESS | EQUAL | GREATER}};
  return known.contains(predicate) ? known.at(predicate) : ~known.at(predicate.substr(1));
}

string canonical(string name) {
  static const std::map<string, string> others = {
      {"accvgpr_read_b32", "mov_b32"},  {"accvgpr_write_b32", "mov_b32"}, {"accvgpr_mov_b32", "mov_b32"},
      {"add_co_ci_u32", "addc_u32"},    {"sub_co_ci_u32", "subb_u32"},    {"subrev_co_ci_u32", "subbrev_u32"},
      {"and_not1_b32", "andn2_b32"},    {"and_not1_b64", "andn2_b64"},    {"or_not1_b32", "orn2_b32"},
      {"or_not1_b64", "orn2_b64"},      {"ffbh_u32", "clz_i32_u32"},      {"flbit_i32_b32", "clz_i32_u32"},
      {"flbit_i32_b64", "clz_i32_u64"}, {"ffbl_b32", "ctz_i32_b32"},      {"ff1_i32_b32", "ctz_i32_b32"},
      {"ff1_i32_b64", "ctz_i32_b64"},   {"ffbh_i32", "cls_i32"},          {"flbit_i32", "cls_i32"},
      {"bfrev_b32", "brev_b32"},        {"mul_lo_u32", "mul_u32"},        {"mul_lo_u16", "mul_u16"},
      {"rcp_iflag_f32", "rcp_f32"},     {"cselect_b32", "select_b32"},    {"cselect_b64", "select_b64"}};
  if (others.contains(name)) return others.at(name);
  for (string qualifier : {"_nc", "_co", "_num", "_legacy"})
    if (size_t at = name.find(qualifier + "_"); at != string::npos) name.erase(at, qualifier.size());
  return name;
}

string spelt_out(string name, const Operand& destination, vector<Operand>& sources) {
  static const std::map<string, string> accumulating = {
      {"fmac", "fma"},   {"mac", "mad"},         {"dot2c", "dot2"},     {"dot2acc", "dot2"},
      {"dot4c", "dot4"}, {"bitset0", "bitset0"}, {"bitset1", "bitset1"}};
  string verb = name.substr(0, name.find('_')), rest = name.substr(verb.size());
  if (accumulating.contains(verb)) {
    sources.push_back(destination);
    return accumulating.at(verb) + rest;
  }
  bool has_literal = verb == "fmaak" || verb == "fmamk" || verb == "madak" || verb == "madmk";
  return has_literal ? verb.substr(0, 3) + rest : name;
}

const Operation* find_operation(const string& name) {
  static const Operations& all = *[] {
    auto* made = new Operations;
    add_integer_operations(*made);
    add_float_operations(*made);
    return made;
  }();
  auto found = all.table.find(name);
  return found == all.table.end() ? nullptr : &found->second;
}

const Operation& operation(const string& name) {
  if (const Operation* found = find_operation(name)) return *found;
  throw Fault("'" + name + "' is not emulated");
}
