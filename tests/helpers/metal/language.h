// The types and operators of Metal's language, as far as SPIRV-Cross uses them.
#pragma once
#include <cstddef>

#define BUILT_IN [[gnu::always_inline]] inline

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using half = _Float16;

namespace metal {

template <class T, int N> struct Lanes { T x, y, z, w; };
template <class T> struct Lanes<T, 2> { T x, y; };

// I... is the numbers of the lanes.
template <class T, int... I> struct Vector : Lanes<T, sizeof...(I)> {
  using Base = Lanes<T, sizeof...(I)>;

  Vector() = default;
  BUILT_IN explicit Vector(T all) : Base{((void)I, all)...} {}
  BUILT_IN Vector(decltype((void)I, T())... lanes) : Base{lanes...} {}
  template <class U> BUILT_IN explicit Vector(Vector<U, I...> other) : Base{T(other[I])...} {}

  // From scalars and shorter vectors, side by side.
  template <class... Parts> requires(sizeof...(Parts) > 1 && sizeof...(Parts) < sizeof...(I))
  BUILT_IN Vector(Parts... parts) {
    int next = 0;
    (append(next, parts), ...);
  }
  BUILT_IN void append(int &next, T part) { (*this)[next++] = part; }
  template <int... J> BUILT_IN void append(int &next, Vector<T, J...> part) { (append(next, part[J]), ...); }

  BUILT_IN T &operator[](int lane) { return (&this->x)[lane]; }
  BUILT_IN T operator[](int lane) const { return (&this->x)[lane]; }
  BUILT_IN Vector operator-() const { return {T(-(*this)[I])...}; }
  BUILT_IN Vector operator~() const { return {T(~(*this)[I])...}; }
  BUILT_IN Vector<bool, I...> operator!() const { return {!(*this)[I]...}; }

  // `v.zw` is written as `v.swizzle<2, 3>()`.
  template <int... J> BUILT_IN auto swizzle() const {
    if constexpr (sizeof...(J) == 2) return Vector<T, 0, 1>((*this)[J]...);
    else if constexpr (sizeof...(J) == 3) return Vector<T, 0, 1, 2>((*this)[J]...);
    else return Vector<T, 0, 1, 2, 3>((*this)[J]...);
  }
};

#define VECTORS(T) \
  using T##2 = Vector<T, 0, 1>; \
  using T##3 = Vector<T, 0, 1, 2>; \
  using T##4 = Vector<T, 0, 1, 2, 3>;
VECTORS(bool) VECTORS(char) VECTORS(uchar) VECTORS(short) VECTORS(ushort) VECTORS(int) VECTORS(uint)
VECTORS(long) VECTORS(ulong) VECTORS(half) VECTORS(float)

// SPIRV-Cross names these two in templates that no shader of ours uses.
template <class T, int N> struct vec;
template <class T, int Columns, int Rows> struct matrix;

#define ARITHMETIC(op) \
  template <class T, int... I> BUILT_IN Vector<T, I...> operator op(Vector<T, I...> a, Vector<T, I...> b) { \
    return {T(a[I] op b[I])...}; \
  } \
  template <class T, int... I> BUILT_IN Vector<T, I...> operator op(Vector<T, I...> a, decltype(T()) b) { \
    return {T(a[I] op b)...}; \
  } \
  template <class T, int... I, class U> BUILT_IN void operator op##=(Vector<T, I...> &a, U b) { a = a op b; }
ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/) ARITHMETIC(%)
ARITHMETIC(&) ARITHMETIC(|) ARITHMETIC(^) ARITHMETIC(<<) ARITHMETIC(>>)

#define PREDICATE(op) \
  template <class T, int... I> BUILT_IN Vector<bool, I...> operator op(Vector<T, I...> a, Vector<T, I...> b) { \
    return {(a[I] op b[I])...}; \
  }
PREDICATE(==) PREDICATE(!=) PREDICATE(<) PREDICATE(<=) PREDICATE(>) PREDICATE(>=) PREDICATE(&&) PREDICATE(||)

template <class T, class U> BUILT_IN T as_type(U value) { return __builtin_bit_cast(T, value); }

}  // namespace metal
