// Number types, text, and the exception that ends a launch.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using f16 = _Float16;
using f32 = float;
using f64 = double;
using std::string;
using std::vector;

// The code did something that is wrong on a real chip, or that is not emulated.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class T> T read_as(const void* bytes) {
  T value;
  memcpy(&value, bytes, sizeof value);
  return value;
}

template <class T> using Bits = std::conditional_t<
    sizeof(T) == 8, u64, std::conditional_t<sizeof(T) == 4, u32, std::conditional_t<sizeof(T) == 2, u16, u8>>>;
template <class T> T from_bits(u64 bits) { return __builtin_bit_cast(T, Bits<T>(bits)); }
template <class T> u64 bits_of(T value) { return __builtin_bit_cast(Bits<T>, value); }
inline u64 low_bits(int count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }
inline i64 sign_extended(u64 value, int bits) { return i64(value << (64 - bits)) >> (64 - bits); }
inline f32 from_bf16(u64 bits) { return from_bits<f32>(bits << 16); }

inline bool contains(const string& text, const string& part) { return text.find(part) != string::npos; }

// Take `part` out of `text`, and tell whether it was there.
inline bool cut(string& text, const string& part) {
  size_t at = text.find(part);
  if (at != string::npos) text.erase(at, part.size());
  return at != string::npos;
}

inline bool starts_with_any(const string& text, std::initializer_list<const char*> prefixes) {
  for (const char* prefix : prefixes)
    if (text.starts_with(prefix)) return true;
  return false;
}

inline string hex(u64 number) {
  char text[20];
  snprintf(text, sizeof text, "%#lx", number);
  return text;
}
