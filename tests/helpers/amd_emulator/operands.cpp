#include "operands.h"

namespace {
u64 constant_of(const Operand& operand, Type type) {
  if (operand.kind == Operand::REAL) {
    if (type.bits == 64) return bits_of(operand.real);
    return type.bits == 16 && type.is_float ? bits_of(f16(operand.real)) : bits_of(f32(operand.real));
  }
  bool is_literal = operand.integer > 64 && operand.integer >> 32 == 0;  // which has only 32 bits
  if (type.bits == 64 && is_literal && type.is_float) return u64(operand.integer) << 32;
  if (type.bits == 64 && is_literal && type.is_signed) return sign_extended(operand.integer, 32);
  return operand.integer;
}

Field field_of(const Operand& operand, int bits, int half) {
  return {bits == 16 ? 16 * (operand.half < 0 ? half : operand.half) : 0, bits};
}

void blend(VectorRegister& target, const Lanes& values, int down, Field field, u32 kept, u64 mask, int lanes) {
  u32 own = low_bits(field.width) << field.shift;
  for (int base = 0; base < lanes; base += 32) {
    u32 on = mask >> base, *__restrict old = target.lane + base;
    for (u32 n = 0; n < 32; n++) {
      u32 fresh = (u32(values.lane[base + n] >> down) << field.shift & own) | (old[n] & kept);
      old[n] = on >> n & 1 ? fresh : old[n];
    }
  }
}
}  // namespace

Source::Source(const Operand& operand, Type type, int half)
    : operand(operand), type(type), field(field_of(operand, type.bits, half)), constant(constant_of(operand, type)) {}

Source Source::lane_mask(const Operand& operand) {
  Source source(operand, {64});
  source.is_mask = true;
  return source;
}

u64 Source::finished(u64 raw) const {
  u64 value = raw >> field.shift & low_bits(field.width), sign = 1ull << (type.bits - 1);
  if (operand.extended) value = sign_extended(value, field.width);
  if (operand.absolute) value &= ~sign;
  if (operand.negated) value ^= sign;
  return widens ? bits_of(f32(from_bits<f16>(value))) : value;
}

u64 Source::uniform(const Wave& wave) const {
  if (operand.kind == Operand::SCALAR) return finished(wave.pair(operand.first));
  return finished(operand.kind == Operand::SCC ? wave.scc : constant);
}

void Source::read(const Wave& wave, Lanes& values) const {
  const int lanes = wave.lanes & ~31;  // so the compiler sees that whole vectors will do
  if (operand.kind != Operand::VECTOR) {
    u64 value = uniform(wave);
    if (is_mask) for (int n = 0; n < lanes; n++) values.lane[n] = value >> u64(n) & 1;
    else for (int n = 0; n < lanes; n++) values.lane[n] = value;
    return;
  }
  const VectorRegister* registers = &wave.v[operand.first];
  for (int n = 0; n < lanes; n++) values.lane[n] = registers[0].lane[n];
  if (type.bits == 64)
    for (int n = 0; n < lanes; n++) values.lane[n] |= u64(registers[1].lane[n]) << 32;
  if (field.width < 32 || operand.absolute || operand.negated) {
    const Source self = *this;  // which no store to `values` can change
    for (int n = 0; n < lanes; n++) values.lane[n] = self.finished(values.lane[n]);
  }
}

Destination::Destination(const Operand& operand, int bits, int half)
    : first(operand.first), bits(bits), field(field_of(operand, std::min(bits, 32), half)) {}

void Destination::write(Wave& wave, u64 value) const { memcpy(&wave.s[first], &value, bits == 64 ? 8 : 4); }

void Destination::write(Wave& wave, const Lanes& values, u64 mask) const {
  u32 kept = preserves ? ~(low_bits(field.width) << field.shift) : 0;
  blend(wave.v[first], values, 0, field, kept, mask, wave.lanes);
  if (bits == 64) blend(wave.v[first + 1], values, 32, field, 0, mask, wave.lanes);
}
