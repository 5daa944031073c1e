// One line of llvm-objdump's listing, taken apart.
#pragma once

#include <map>

#include "code_object.h"

// Scalar registers with names of their own. The last is not the hardware's: results that nobody wants go there.
enum Register { VCC = 106, TTMP = 108, M0 = 124, EXEC = 126, NOWHERE = 128 };

struct Operand {
  enum Kind { VECTOR, SCALAR, INTEGER, REAL, SCC, OFF } kind = OFF;
  int first = 0, count = 1;  // registers
  int half = -1;             // 0 for "v1.l", 1 for "v1.h"
  i64 integer = 0;
  f64 real = 0;
  bool negated = false, absolute = false, extended = false;

  static Operand scalar(int first) { return {.kind = SCALAR, .first = first}; }
  static Operand constant(i64 value) { return {.kind = INTEGER, .integer = value}; }
};

struct Instruction {
  Instruction(const Kernel& kernel, const string& text, u32 first_word);

  // Reading a modifier marks it as understood.
  bool has(const string& modifier);
  string text(const string& modifier, const string& otherwise);
  i64 number(const string& modifier, i64 otherwise = 0);
  int item(const string& modifier, size_t position, int otherwise = 0);  // of a list such as op_sel:[0,1]
  void check_all_understood() const;

  const Kernel& kernel;
  u32 first_word;
  string name;  // without the suffix that tells its encoding
  vector<Operand> operands;

 private:
  std::map<string, string> modifiers, unread;
};
