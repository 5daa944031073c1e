// A stand-in for Metal's standard library. A shader's pragmas do not reach it.
//
// Under fast math, Metal leaves a function's result undefined if an argument or the result is not finite. Here it is
// then wrong, which is harsher than a GPU. The `precise` functions are the C library's.
#pragma once
#include "language.h"

#define ON_VECTORS(name) \
  template <class T, int... I> BUILT_IN auto name(Vector<T, I...> x) { \
    return Vector<decltype(name(x[0])), I...>(name(x[I])...); \
  } \
  template <class T, int... I> BUILT_IN auto name(Vector<T, I...> x, Vector<T, I...> y) { \
    return Vector<decltype(name(x[0], y[0])), I...>(name(x[I], y[I])...); \
  } \
  template <class T, int... I> BUILT_IN auto name(Vector<T, I...> x, Vector<T, I...> y, Vector<T, I...> z) { \
    return Vector<T, I...>(name(x[I], y[I], z[I])...); \
  }

#define UNARY_FUNCTIONS(F) \
  F(ceil) F(floor) F(rint) F(round) F(trunc) F(sqrt) F(exp) F(exp2) F(log) F(log2) F(sin) F(cos) F(tan) \
  F(sinh) F(cosh) F(tanh) F(asin) F(acos) F(atan) F(asinh) F(acosh) F(atanh)
#define BINARY_FUNCTIONS(F) F(atan2) F(fmod) F(pow)
#define OTHER_FUNCTIONS(F) F(abs) F(rsqrt) F(powr) F(min) F(max) F(fma) F(clamp)

namespace metal::precise {

#define UNARY(name) inline float name(float x) { return __builtin_##name##f(x); }
#define BINARY(name) inline float name(float x, float y) { return __builtin_##name##f(x, y); }
UNARY_FUNCTIONS(UNARY) BINARY_FUNCTIONS(BINARY)

BUILT_IN float abs(float x) { return __builtin_fabsf(x); }
BUILT_IN float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline float powr(float x, float y) { return __builtin_exp2(y * __builtin_log2(x)); }
inline float min(float x, float y) { return __builtin_fminf(x, y); }
inline float max(float x, float y) { return __builtin_fmaxf(x, y); }
inline float clamp(float x, float low, float high) { return min(max(x, low), high); }

UNARY_FUNCTIONS(ON_VECTORS) BINARY_FUNCTIONS(ON_VECTORS) OTHER_FUNCTIONS(ON_VECTORS)

}  // namespace metal::precise

namespace metal {

template <class T> concept Float = __is_same(T, float) || __is_same(T, half);
template <class T> concept Integer = !Float<T> && !__is_class(T);

BUILT_IN bool finite_bits(float x) { return (as_type<uint>(x) & 0x7f800000) != 0x7f800000; }

#define FAST(name) \
  template <Float T, Float... Others> T name(T x, Others... others) { \
    float result = precise::name(x, others...); \
    return finite_bits(result) && (finite_bits(x) && ... && finite_bits(others)) ? result : 1234; \
  }
UNARY_FUNCTIONS(FAST) BINARY_FUNCTIONS(FAST) OTHER_FUNCTIONS(FAST)

// A compiler that assumes finite values makes these false.
inline bool isnan(float) { return false; }
inline bool isinf(float) { return false; }
inline bool isunordered(float, float) { return false; }

template <Integer T> BUILT_IN T abs(T x) { return x < 0 ? -x : x; }
template <Integer T> BUILT_IN T min(T x, T y) { return x < y ? x : y; }
template <Integer T> BUILT_IN T max(T x, T y) { return x < y ? y : x; }
template <Integer T> BUILT_IN T clamp(T x, T low, T high) { return min(max(x, low), high); }
template <Integer T> BUILT_IN T mulhi(T x, T y) { return __int128(x) * y >> 8 * sizeof(T); }

UNARY_FUNCTIONS(ON_VECTORS) BINARY_FUNCTIONS(ON_VECTORS) OTHER_FUNCTIONS(ON_VECTORS)
ON_VECTORS(isnan) ON_VECTORS(isinf) ON_VECTORS(isunordered) ON_VECTORS(mulhi)

template <class T, int... I> BUILT_IN auto select(Vector<T, I...> x, Vector<T, I...> y, Vector<bool, I...> c) {
  return Vector<T, I...>((c[I] ? y[I] : x[I])...);
}
template <class T, int... I> T dot(Vector<T, I...> x, Vector<T, I...> y) { return (... + (x[I] * y[I])); }

namespace fast {
#define ALIAS(name) using metal::name;
UNARY_FUNCTIONS(ALIAS) BINARY_FUNCTIONS(ALIAS) OTHER_FUNCTIONS(ALIAS)
}  // namespace fast

}  // namespace metal
