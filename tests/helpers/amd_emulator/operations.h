// The arithmetic of the scalar and the vector instructions, by their names without "s_" or "v_".
#pragma once

#include <unordered_map>
#include <utility>

#include "operands.h"

constexpr int MAX_SOURCES = 4;

struct Operation {
  Type result;
  vector<Type> sources;
  void (*apply)(const Lanes* sources, Lanes& result, int lanes);
};

// Two values are in exactly one of these. "relation_f32" and the like tell which.
enum Relation : u32 { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
u32 relations_of(const string& predicate);  // those in which "le", "nge" or the like holds

// One name for an operation that the generations spell differently.
string canonical(string name);
// Give an instruction's implied operand, and name its plain form.
string spelt_out(string name, const Operand& destination, vector<Operand>& sources);
const Operation* find_operation(const string& name);  // or null
const Operation& operation(const string& name);       // or a Fault

// The table that `integers.cpp` and `floats.cpp` fill. An operation is a lambda for one lane.
class Operations {
 public:
  template <class F> void add(const string& name, F) { table[name] = make<F>(&F::operator()); }

  template <class T> void add_relation(const string& type) {
    add("relation_" + type, [](T a, T b) -> u32 {
      return a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED;
    });
  }

  std::unordered_map<string, Operation> table;

 private:
  template <class T> static Type type_of() { return {8 * sizeof(T), !std::is_integral_v<T>, std::is_signed_v<T>}; }

  template <class F, class R, class... A> static Operation make(R (F::*)(A...) const) {
    auto apply = [](const Lanes* __restrict in, Lanes& __restrict out, int lanes) {
      [&]<size_t... I>(std::index_sequence<I...>) {
        for (int base = 0; base < lanes; base += 8)  // in groups, which the compiler makes vectors of
          for (int n = 0; n < 8; n++) out.lane[base + n] = bits_of(F()(from_bits<A>(in[I].lane[base + n])...));
      }(std::index_sequence_for<A...>());
    };
    return {type_of<R>(), {type_of<A>()...}, apply};
  }
};

void add_integer_operations(Operations& operations);
void add_float_operations(Operations& operations);
