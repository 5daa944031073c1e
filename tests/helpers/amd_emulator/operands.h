// Read and write an instruction's operands, for all lanes at once.
#pragma once

#include "wave.h"

struct Type {
  int bits;
  bool is_float = false, is_signed = false;
};

// A value for each lane. One of any type is kept in the low bits.
struct alignas(64) Lanes {
  u64 lane[MAX_LANES];
};

// A part of a register.
struct Field {
  int shift = 0, width = 32;
};

struct Source {
  // `half` picks the part of a register for a 16-bit type, unless the operand says which.
  Source(const Operand& operand, Type type, int half = 0);
  static Source lane_mask(const Operand& operand);  // each lane gets its own bit

  u64 uniform(const Wave& wave) const;  // of any but a vector register
  void read(const Wave& wave, Lanes& values) const;

  Operand operand;
  Type type;
  Field field;
  bool widens = false;  // from f16 to f32

 private:
  bool is_mask = false;
  u64 constant = 0;
  u64 finished(u64 raw) const;
};

struct Destination {
  Destination(const Operand& operand, int bits, int half = 0);

  void write(Wave& wave, u64 value) const;                      // to a scalar register
  void write(Wave& wave, const Lanes& values, u64 mask) const;  // to a vector one

  int first, bits;
  Field field;
  bool preserves = true;  // the bits outside `field`
};
