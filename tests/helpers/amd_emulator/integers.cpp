// Operations on integers and bits. "X flag" is the carry or the SCC that X gives, and "X clamp" is X with saturation.
#include <algorithm>
#include <bit>
#include <limits>

#include "operations.h"

namespace {
using std::max, std::min;

u64 u24(u32 x) { return x & 0xFFFFFF; }
i64 i24(u32 x) { return sign_extended(x, 24); }

template <class T> T saturated(i64 x) {
  return std::clamp<i64>(x, std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
}

template <class T> T bit_field(T value, int offset, int width) {
  u64 field = u64(value >> offset) & low_bits(width);
  return std::is_signed_v<T> && width && width < 64 ? sign_extended(field, width) : field;
}

u32 permute_bytes(u32 high, u32 low, u32 selectors) {
  u64 both = u64(high) << 32 | low;
  u32 result = 0;
  for (int n = 0; n < 4; n++) {
    u32 selector = selectors >> 8 * n & 255, sign = both >> (selector % 4 * 16 + 15) & 1;
    u32 byte = selector < 8 ? both >> 8 * selector & 255 : selector < 12 ? 255 * sign : selector == 12 ? 0 : 255;
    result |= byte << 8 * n;
  }
  return result;
}

u32 reversed(u32 x) {
  u32 result = 0;
  for (int n = 0; n < 32; n++) result |= (x >> n & 1) << (31 - n);
  return result;
}

template <class T> T dot4(u32 a, u32 b) {
  using Byte = std::conditional_t<std::is_signed_v<T>, i8, u8>;
  T sum = 0;
  for (int shift = 0; shift < 32; shift += 8) sum += Byte(a >> shift) * Byte(b >> shift);
  return sum;
}

template <class T> void add_bitwise(Operations& o, const string& t) {
  o.add("mov_" + t, [](T a) { return a; });
  o.add("not_" + t, [](T a) -> T { return ~a; });
  o.add("and_" + t, [](T a, T b) -> T { return a & b; });
  o.add("or_" + t, [](T a, T b) -> T { return a | b; });
  o.add("xor_" + t, [](T a, T b) -> T { return a ^ b; });
  o.add("cndmask_" + t, [](T a, T b, u32 condition) { return condition ? b : a; });
  o.add("bitop3_" + t, [](T a, T b, T c, u32 table) {
    T result = 0;
    for (int row = 0; row < 8; row++)
      if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
  });
  using Count = std::conditional_t<sizeof(T) == 2, u16, u32>;
  using Signed = std::make_signed_t<T>;
  o.add("lshl_" + t, [](T a, Count n) -> T { return a << n % (8 * sizeof a); });
  o.add("lshr_" + t, [](T a, Count n) -> T { return a >> n % (8 * sizeof a); });
  o.add("ashr_i" + t.substr(1), [](Signed a, Count n) -> Signed { return a >> n % (8 * sizeof a); });
}

// Those that work on masks of lanes.
template <class T> void add_masks(Operations& o, const string& t) {
  o.add("andn2_" + t, [](T a, T b) { return a & ~b; });
  o.add("orn2_" + t, [](T a, T b) { return a | ~b; });
  o.add("nand_" + t, [](T a, T b) { return ~(a & b); });
  o.add("nor_" + t, [](T a, T b) { return ~(a | b); });
  o.add("xnor_" + t, [](T a, T b) { return ~(a ^ b); });
  o.add("select_" + t, [](T a, T b, u32 condition) { return condition ? a : b; });
  o.add("bfm_" + t, [](u32 width, u32 offset) -> T {
    return low_bits(width % (8 * sizeof(T))) << offset % (8 * sizeof(T));
  });
  o.add("bcnt1_i32_" + t, [](T a) { return std::popcount(a); });
  o.add("ctz_i32_" + t, [](T a) { return a ? std::countr_zero(a) : -1; });
  o.add("clz_i32_u" + t.substr(1), [](T a) { return a ? std::countl_zero(a) : -1; });
}

template <class T> void add_arithmetic(Operations& o, const string& t) {
  o.add_relation<T>(t);
  o.add("add_" + t, [](T a, T b) -> T { return a + b; });
  o.add("sub_" + t, [](T a, T b) -> T { return a - b; });
  o.add("mul_" + t, [](T a, T b) -> T { return a * b; });
  if constexpr (sizeof(T) < 8) {
    o.add("add_" + t + " clamp", [](T a, T b) { return saturated<T>(i64(a) + b); });
    o.add("sub_" + t + " clamp", [](T a, T b) { return saturated<T>(i64(a) - b); });
    o.add("mad_" + t, [](T a, T b, T c) -> T { return a * b + c; });
    o.add("min_" + t, [](T a, T b) { return min(a, b); });
    o.add("max_" + t, [](T a, T b) { return max(a, b); });
    o.add("min3_" + t, [](T a, T b, T c) { return min(min(a, b), c); });
    o.add("max3_" + t, [](T a, T b, T c) { return max(max(a, b), c); });
    o.add("med3_" + t, [](T a, T b, T c) { return max(min(a, b), min(max(a, b), c)); });
  }
  if constexpr (sizeof(T) == 4) {
    using Wide = std::conditional_t<std::is_signed_v<T>, i64, u64>;
    o.add("add_" + t + " flag", [](T a, T b) { return i64(a) + b != T(a + b); });
    o.add("sub_" + t + " flag", [](T a, T b) { return i64(a) - b != T(a - b); });
    o.add("min_" + t + " flag", [](T a, T b) { return a < b; });
    o.add("max_" + t + " flag", [](T a, T b) { return a >= b; });
    o.add("minmax_" + t, [](T a, T b, T c) { return max(min(a, b), c); });
    o.add("maxmin_" + t, [](T a, T b, T c) { return min(max(a, b), c); });
    o.add("mul_hi_" + t, [](T a, T b) -> T { return Wide(a) * b >> 32; });
    o.add("bfe_" + t, [](T a, u32 offset, u32 width) { return bit_field(a, offset & 31, width & 31); });
    string mad = "mad_" + t.substr(0, 1) + "64_" + t;
    o.add(mad, [](T a, T b, Wide c) { return Wide(a) * b + c; });
    o.add(mad + " flag", [](T a, T b, Wide c) { return bool((__int128(a) * b + c) >> 64 & 1); });
  }
  if constexpr (sizeof(T) >= 4)
    o.add("scalar bfe_" + t, [](T a, u32 place) { return bit_field(a, place % (8 * sizeof a), place >> 16 & 127); });
}
}  // namespace

void add_integer_operations(Operations& o) {
  add_bitwise<u16>(o, "b16"), add_bitwise<u32>(o, "b32"), add_bitwise<u64>(o, "b64");
  add_masks<u32>(o, "b32"), add_masks<u64>(o, "b64");
  add_arithmetic<u16>(o, "u16"), add_arithmetic<u32>(o, "u32"), add_arithmetic<u64>(o, "u64");
  add_arithmetic<i16>(o, "i16"), add_arithmetic<i32>(o, "i32"), add_arithmetic<i64>(o, "i64");

  o.add("addc_u32", [](u32 a, u32 b, u32 carry) { return a + b + carry; });
  o.add("addc_u32 flag", [](u32 a, u32 b, u32 carry) { return bool((u64(a) + b + carry) >> 32); });
  o.add("subb_u32", [](u32 a, u32 b, u32 borrow) { return a - b - borrow; });
  o.add("subb_u32 flag", [](u32 a, u32 b, u32 borrow) { return a < u64(b) + borrow; });
  o.add("abs_i32", [](i32 a) { return a < 0 ? -a : a; });
  o.add("add3_u32", [](u32 a, u32 b, u32 c) { return a + b + c; });
  o.add("xad_u32", [](u32 a, u32 b, u32 c) { return (a ^ b) + c; });
  o.add("add_lshl_u32", [](u32 a, u32 b, u32 n) { return (a + b) << n % 32; });
  o.add("lshl_add_u32", [](u32 a, u32 n, u32 c) { return (a << n % 32) + c; });
  o.add("lshl_add_u32 flag", [](u32 a, u32 n, u32 c) { return bool(((u64(a) << n % 32) + c) >> 32); });
  o.add("lshl_add_u64", [](u64 a, u32 n, u64 c) { return (a << n % 8) + c; });
  o.add("mul_u32_u24", [](u32 a, u32 b) -> u32 { return u24(a) * u24(b); });
  o.add("mul_i32_i24", [](u32 a, u32 b) -> i32 { return i24(a) * i24(b); });
  o.add("mul_hi_u32_u24", [](u32 a, u32 b) -> u32 { return u24(a) * u24(b) >> 32; });
  o.add("mul_hi_i32_i24", [](u32 a, u32 b) -> i32 { return i24(a) * i24(b) >> 32; });
  o.add("mad_u32_u24", [](u32 a, u32 b, u32 c) -> u32 { return u24(a) * u24(b) + c; });
  o.add("mad_i32_i24", [](u32 a, u32 b, i32 c) -> i32 { return i24(a) * i24(b) + c; });
  o.add("mad_u32_u16", [](u16 a, u16 b, u32 c) { return u32(a) * b + c; });
  o.add("mad_i32_i16", [](i16 a, i16 b, i32 c) { return a * b + c; });
  o.add("dot4_i32_i8", [](u32 a, u32 b, i32 c) { return dot4<i32>(a, b) + c; });
  o.add("dot4_u32_u8", [](u32 a, u32 b, u32 c) { return dot4<u32>(a, b) + c; });

  o.add("or3_b32", [](u32 a, u32 b, u32 c) { return a | b | c; });
  o.add("xor3_b32", [](u32 a, u32 b, u32 c) { return a ^ b ^ c; });
  o.add("and_or_b32", [](u32 a, u32 b, u32 c) { return (a & b) | c; });
  o.add("lshl_or_b32", [](u32 a, u32 n, u32 c) { return a << n % 32 | c; });
  o.add("bfi_b32", [](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); });
  o.add("alignbit_b32", [](u32 high, u32 low, u32 n) -> u32 { return (u64(high) << 32 | low) >> n % 32; });
  o.add("alignbyte_b32", [](u32 high, u32 low, u32 n) -> u32 { return (u64(high) << 32 | low) >> n % 4 * 8; });
  o.add("perm_b32", [](u32 high, u32 low, u32 selectors) { return permute_bytes(high, low, selectors); });
  o.add("brev_b32", [](u32 a) { return reversed(a); });
  o.add("cls_i32", [](i32 a) { return a == a >> 31 ? -1 : std::countl_zero(u32(a ^ a >> 31)); });
  o.add("bcnt_u32_b32", [](u32 a, u32 b) { return std::popcount(a) + b; });
  o.add("bitset0_b32", [](u32 n, u32 old) { return old & ~(1u << n % 32); });
  o.add("bitset1_b32", [](u32 n, u32 old) { return old | 1u << n % 32; });
  o.add("sext_i32_i8", [](u32 a) -> i32 { return i8(a); });
  o.add("sext_i32_i16", [](u32 a) -> i32 { return i16(a); });
  o.add("cvt_i32_i16", [](i16 a) -> i32 { return a; });
  o.add("cvt_u32_u16", [](u16 a) -> u32 { return a; });
  o.add("cvt_pk_i16_i32", [](i32 a, i32 b) -> u32 { return u16(saturated<i16>(a)) | saturated<i16>(b) << 16; });
  o.add("cvt_pk_u16_u32", [](u32 a, u32 b) -> u32 { return saturated<u16>(a) | saturated<u16>(b) << 16; });
  o.add("pack_ll_b32_b16", [](u32 a, u32 b) { return (a & 0xFFFF) | b << 16; });
  o.add("pack_lh_b32_b16", [](u32 a, u32 b) { return (a & 0xFFFF) | (b & 0xFFFF0000); });
  o.add("pack_hl_b32_b16", [](u32 a, u32 b) { return a >> 16 | b << 16; });
  o.add("pack_hh_b32_b16", [](u32 a, u32 b) { return a >> 16 | (b & 0xFFFF0000); });
}
