// Operations on floats. Those that the hardware approximates, to about one unit in the last place, are exact here.
#include <cmath>
#include <limits>

#include "operations.h"

namespace {
template <class T> using Wide = std::conditional_t<sizeof(T) == 2, f32, T>;  // in which <cmath> can work

// These two give the number if the other is NaN.
template <class T> T least(T a, T b) { return a < b || b != b || (a == b && std::signbit(Wide<T>(a))) ? a : b; }
template <class T> T most(T a, T b) { return a > b || b != b || (a == b && std::signbit(Wide<T>(b))) ? a : b; }
template <class T> T minimum(T a, T b) { return a != a || b != b ? a + b : least(a, b); }
template <class T> T maximum(T a, T b) { return a != a || b != b ? a + b : most(a, b); }

template <class T> T median(T a, T b, T c) {
  return a != a || b != b || c != c ? least(least(a, b), c) : most(least(a, b), least(most(a, b), c));
}

template <class T> T fused(T a, T b, T c) {
  if constexpr (sizeof(T) == 2) return f64(a) * f64(b) + f64(c);
  else return std::fma(a, b, c);
}

// The unit for exponentials, roots and the like has no subnormal f32.
template <class T> T flushed(T x) {
  if constexpr (sizeof(T) == 4) return std::fabs(x) < std::numeric_limits<f32>::min() ? std::copysign(0.f, x) : x;
  else return x;
}

template <class T> T transcendental(f64 (*function)(f64), T x) { return flushed(T(function(flushed(x)))); }

template <class I> I truncated(f64 x) {
  using Limits = std::numeric_limits<I>;
  return x != x ? 0 : x <= Limits::min() ? Limits::min() : x >= Limits::max() ? Limits::max() : I(x);
}

// The bit for its class: two kinds of NaN, then from minus infinity through normal, subnormal and zero to infinity.
template <class T> u32 class_of(T x) {
  constexpr int fraction = sizeof(T) == 2 ? 10 : sizeof(T) == 4 ? 23 : 52;
  u64 size = bits_of(x) & low_bits(8 * sizeof x - 1);
  if (x != x) return size >> (fraction - 1) & 1 ? 2 : 1;
  int rank = std::isinf(Wide<T>(x)) ? 3 : size >> fraction ? 2 : size != 0;
  return std::signbit(Wide<T>(x)) ? 32 >> rank : 64 << rank;
}

u32 to_bf16(f32 x) {
  u32 bits = bits_of(x);
  return x != x ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

u32 to_f16_towards_zero(f32 x) {
  f16 nearest = x;
  return bits_of(nearest) - (std::fabs(f32(nearest)) > std::fabs(x));
}

f32 half_of(u32 pair, int half) { return from_bits<f16>(pair >> 16 * half); }

template <class T> void add_arithmetic(Operations& o, const string& t) {
  using W = Wide<T>;
  using Exponent = std::conditional_t<sizeof(T) == 2, i16, i32>;
  o.add_relation<T>(t);
  o.add("class_" + t, [](T a, std::make_unsigned_t<Exponent> classes) { return class_of(a) & classes; });
  o.add("add_" + t, [](T a, T b) -> T { return a + b; });
  o.add("sub_" + t, [](T a, T b) -> T { return a - b; });
  o.add("mul_" + t, [](T a, T b) -> T { return a * b; });
  o.add("fma_" + t, [](T a, T b, T c) { return fused(a, b, c); });
  o.add("min_" + t, [](T a, T b) { return least(a, b); });
  o.add("max_" + t, [](T a, T b) { return most(a, b); });
  o.add("minimum_" + t, [](T a, T b) { return minimum(a, b); });
  o.add("maximum_" + t, [](T a, T b) { return maximum(a, b); });
  o.add("clamp_" + t, [](T a) { return least(most(a, T(0)), T(1)); });
  o.add("trunc_" + t, [](T a) -> T { return std::trunc(W(a)); });
  o.add("floor_" + t, [](T a) -> T { return std::floor(W(a)); });
  o.add("ceil_" + t, [](T a) -> T { return std::ceil(W(a)); });
  o.add("rndne_" + t, [](T a) -> T { return std::nearbyint(W(a)); });
  o.add("fract_" + t, [](T a) { return minimum<T>(W(a) - std::floor(W(a)), from_bits<T>(bits_of(T(1)) - 1)); });
  o.add("ldexp_" + t, [](T a, Exponent n) -> T { return std::ldexp(W(a), n); });
  o.add("frexp_mant_" + t, [](T a) -> T { int unused; return std::frexp(W(a), &unused); });
  o.add((sizeof(T) == 2 ? "frexp_exp_i16_" : "frexp_exp_i32_") + t,
        [](T a) -> Exponent { return std::isfinite(W(a)) && a != 0 ? std::ilogb(W(a)) + 1 : 0; });
  o.add("rcp_" + t, [](T a) { return flushed(T(1 / flushed(a))); });
  o.add("sqrt_" + t, [](T a) { return transcendental(std::sqrt, a); });
  o.add("rsq_" + t, [](T a) { return transcendental([](f64 x) { return 1 / std::sqrt(x); }, a); });

  // A division is a fixed run of instructions that rounds correctly. Here the last of them does it all.
  o.add("div_scale_" + t, [](T a, T, T) { return a; });
  o.add("div_scale_" + t + " flag", [](T, T, T) { return false; });
  o.add("div_fmas_" + t, [](T a, T b, T c) { return fused(a, b, c); });
  o.add("div_fixup_" + t, [](T, T denominator, T numerator) -> T { return numerator / denominator; });

  if constexpr (sizeof(T) < 8) {
    o.add("min3_" + t, [](T a, T b, T c) { return least(least(a, b), c); });
    o.add("max3_" + t, [](T a, T b, T c) { return most(most(a, b), c); });
    o.add("med3_" + t, [](T a, T b, T c) { return median(a, b, c); });
    o.add("minmax_" + t, [](T a, T b, T c) { return most(least(a, b), c); });
    o.add("maxmin_" + t, [](T a, T b, T c) { return least(most(a, b), c); });
    o.add("minimum3_" + t, [](T a, T b, T c) { return minimum(minimum(a, b), c); });
    o.add("maximum3_" + t, [](T a, T b, T c) { return maximum(maximum(a, b), c); });
    o.add("minimummaximum_" + t, [](T a, T b, T c) { return maximum(minimum(a, b), c); });
    o.add("maximumminimum_" + t, [](T a, T b, T c) { return minimum(maximum(a, b), c); });
    o.add("exp_" + t, [](T a) { return transcendental(std::exp2, a); });
    o.add("log_" + t, [](T a) { return transcendental(std::log2, a); });
    o.add("sin_" + t, [](T turns) { return transcendental([](f64 x) { return std::sin(2 * M_PI * x); }, turns); });
    o.add("cos_" + t, [](T turns) { return transcendental([](f64 x) { return std::cos(2 * M_PI * x); }, turns); });
  }
}

template <class F, class I> void add_conversions(Operations& o, const string& f, const string& i) {
  o.add("cvt_" + f + "_" + i, [](I a) { return F(a); });
  o.add("cvt_" + i + "_" + f, [](F a) { return truncated<I>(a); });
}
}  // namespace

void add_float_operations(Operations& o) {
  add_arithmetic<f16>(o, "f16"), add_arithmetic<f32>(o, "f32"), add_arithmetic<f64>(o, "f64");
  add_conversions<f16, i16>(o, "f16", "i16"), add_conversions<f16, u16>(o, "f16", "u16");
  add_conversions<f32, i32>(o, "f32", "i32"), add_conversions<f32, u32>(o, "f32", "u32");
  add_conversions<f64, i32>(o, "f64", "i32"), add_conversions<f64, u32>(o, "f64", "u32");

  o.add("cvt_f16_f32", [](f32 a) { return f16(a); });
  o.add("cvt_f32_f16", [](f16 a) { return f32(a); });
  o.add("cvt_f32_f64", [](f64 a) { return f32(a); });
  o.add("cvt_f64_f32", [](f32 a) { return f64(a); });
  o.add("cvt_f32_bf16", [](u16 a) { return from_bf16(a); });
  o.add("cvt_hi_f32_f16", [](u32 a) { return half_of(a, 1); });
  o.add("cvt_f32_ubyte0", [](u32 a) -> f32 { return u8(a); });
  o.add("cvt_f32_ubyte1", [](u32 a) -> f32 { return u8(a >> 8); });
  o.add("cvt_f32_ubyte2", [](u32 a) -> f32 { return u8(a >> 16); });
  o.add("cvt_f32_ubyte3", [](u32 a) -> f32 { return u8(a >> 24); });
  o.add("cvt_pk_f16_f32", [](f32 a, f32 b) -> u32 { return bits_of(f16(a)) | bits_of(f16(b)) << 16; });
  o.add("cvt_pk_bf16_f32", [](f32 a, f32 b) { return to_bf16(a) | to_bf16(b) << 16; });
  o.add("cvt_pkrtz_f16_f32", [](f32 a, f32 b) { return to_f16_towards_zero(a) | to_f16_towards_zero(b) << 16; });
  o.table["cvt_pk_rtz_f16_f32"] = o.table["cvt_pkrtz_f16_f32"];
  o.add("pack_b32_f16", [](f16 a, f16 b) -> u32 { return bits_of(a) | bits_of(b) << 16; });

  o.add("mad_f32", [](f32 a, f32 b, f32 c) { return flushed(flushed(flushed(a) * flushed(b)) + flushed(c)); });
  o.add("fma_mix_f16", [](f32 a, f32 b, f32 c) { return f16(std::fma(a, b, c)); });
  o.add("dot2_f32_f16", [](u32 a, u32 b, f32 c) -> f32 {
    return f64(half_of(a, 0)) * half_of(b, 0) + f64(half_of(a, 1)) * half_of(b, 1) + c;
  });
  o.add("dot2_f32_bf16", [](u32 a, u32 b, f32 c) -> f32 {
    return f64(from_bf16(a)) * from_bf16(b) + f64(from_bf16(a >> 16)) * from_bf16(b >> 16) + c;
  });
}
