#include "instruction.h"

namespace {
// The words between the spaces and commas that no bracket encloses.
vector<string> words_of(const string& text) {
  vector<string> words(1);
  int depth = 0;
  for (char letter : text) {
    depth += (letter == '[' || letter == '(') - (letter == ']' || letter == ')');
    if (depth || (letter != ' ' && letter != ',')) words.back() += letter;
    else if (!words.back().empty()) words.emplace_back();
  }
  if (words.back().empty()) words.pop_back();
  return words;
}

bool unwrap(string& word, const string& opening, const string& closing) {
  if (!word.starts_with(opening) || !word.ends_with(closing)) return false;
  word = word.substr(opening.size(), word.size() - opening.size() - closing.size());
  return true;
}

// "v3", "v3.h" or "v[4:7]", for the prefix "v".
bool parse_registers(const string& word, const string& prefix, Operand::Kind kind, int base, Operand& operand) {
  if (!word.starts_with(prefix)) return false;
  const char* rest = word.c_str() + prefix.size();
  int first, last;
  if (sscanf(rest, "[%d:%d]", &first, &last) != 2) {
    if (!isdigit(*rest)) return false;
    first = last = atoi(rest);
  }
  operand.kind = kind, operand.first = base + first, operand.count = last - first + 1;
  operand.half = word.ends_with(".l") ? 0 : word.ends_with(".h") ? 1 : -1;
  return true;
}

// False if the word is a modifier.
bool parse_operand(string word, const Kernel& kernel, Operand& operand) {
  static const std::map<string, int> named = {
      {"vcc", VCC},   {"vcc_lo", VCC},   {"vcc_hi", VCC + 1},   {"m0", M0},
      {"exec", EXEC}, {"exec_lo", EXEC}, {"exec_hi", EXEC + 1}, {"flat_scratch_lo", 102}, {"flat_scratch_hi", 103}};
  operand.negated = unwrap(word, "neg(", ")") || (!isdigit(word[1]) && unwrap(word, "-", ""));
  operand.absolute = unwrap(word, "|", "|");
  operand.extended = unwrap(word, "sext(", ")");
  unwrap(word, "lit(", ")");
  if (word == "off") return true;
  if (word == "src_scc" || word == "scc") {
    operand.kind = Operand::SCC;
  } else if (word == "null") {
    operand.kind = Operand::INTEGER, operand.first = NOWHERE;
  } else if (named.contains(word)) {
    operand.kind = Operand::SCALAR, operand.first = named.at(word);
    operand.count = word == "vcc" || word == "exec" ? 2 : 1;
  } else if (isdigit(word[word[0] == '-']) && contains(word, ".")) {
    operand.kind = Operand::REAL, operand.real = std::stod(word);
  } else if (isdigit(word[word[0] == '-'])) {
    operand.kind = Operand::INTEGER, operand.integer = std::stoull(word, nullptr, 0);
  } else {
    return parse_registers(word, "v", Operand::VECTOR, 0, operand) ||
           parse_registers(word, "a", Operand::VECTOR, kernel.first_accumulator, operand) ||
           parse_registers(word, "s", Operand::SCALAR, 0, operand) ||
           parse_registers(word, "ttmp", Operand::SCALAR, TTMP, operand);
  }
  return true;
}
}  // namespace

Instruction::Instruction(const Kernel& kernel, const string& text, u32 first_word)
    : kernel(kernel), first_word(first_word) {
  vector<string> words = words_of(text);
  name = words[0];
  for (const char* encoding : {"_dpp", "_sdwa", "_e32", "_e64"}) unwrap(name, "", encoding);
  for (size_t n = 1; n < words.size(); n++) {
    if (Operand operand; parse_operand(words[n], kernel, operand)) {
      if (operand.kind == Operand::VECTOR && operand.first + operand.count > kernel.registers)
        throw Fault(words[n] + " is beyond the kernel's " + std::to_string(kernel.registers) + " registers");
      operands.push_back(operand);
    } else {
      size_t colon = words[n].find(':');
      modifiers[words[n].substr(0, colon)] = colon == string::npos ? "" : words[n].substr(colon + 1);
    }
  }
  unread = modifiers;
}

bool Instruction::has(const string& modifier) {
  unread.erase(modifier);
  return modifiers.contains(modifier);
}

string Instruction::text(const string& modifier, const string& otherwise) {
  return has(modifier) ? modifiers.at(modifier) : otherwise;
}

i64 Instruction::number(const string& modifier, i64 otherwise) {
  return has(modifier) ? std::stoll(modifiers.at(modifier), nullptr, 0) : otherwise;
}

int Instruction::item(const string& modifier, size_t position, int otherwise) {
  string list = text(modifier, "");  // of single digits
  return 2 * position + 1 < list.size() ? list[2 * position + 1] - '0' : otherwise;
}

void Instruction::check_all_understood() const {
  if (!unread.empty()) throw Fault("'" + unread.begin()->first + "' is not emulated here");
}
