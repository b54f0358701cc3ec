// Integer helpers for sizes and indices. Plain C++, as a build's host code uses them too.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define STITCH_INLINE __host__ __device__ __forceinline__
#else
#define STITCH_INLINE inline __attribute__((always_inline))
#endif

namespace stitch {

template <class A, class B>
STITCH_INLINE constexpr std::common_type_t<A, B> min_of(A a, B b) {
  return b < a ? b : a;
}

template <class A, class B>
STITCH_INLINE constexpr std::common_type_t<A, B> max_of(A a, B b) {
  return a < b ? b : a;
}

template <class A, class B>
STITCH_INLINE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

// Tells the compiler that `value` is not negative, which halves the cost of dividing it.
template <class Index, class T>
STITCH_INLINE Index assume_nonnegative(T value) {
  return Index(std::make_unsigned_t<Index>(value) << 1 >> 1);
}

// Division and remainder as in Python, for operands that may be negative.
template <class A, class B>
STITCH_INLINE constexpr auto floor_div(A a, B b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <class A, class B>
STITCH_INLINE constexpr auto floor_mod(A a, B b) {
  return a - floor_div(a, b) * b;
}

// The floating-point steps by which PyTorch scales sizes and positions. A scale is passed as its bits.
template <class A, class B>
STITCH_INLINE int32_t scale32(A top, B bottom) {
  return __builtin_bit_cast(int32_t, float(top) / float(max_of(bottom, 1)));
}

template <class A, class B>
STITCH_INLINE int64_t scale64(A top, B bottom) {
  return __builtin_bit_cast(int64_t, double(top) / double(max_of(bottom, 1)));
}

template <class A, class B>
STITCH_INLINE std::common_type_t<A, B> scaled32(A position, B scale) {
  return floorf(float(position) * __builtin_bit_cast(float, int32_t(scale)));
}

template <class A, class B>
STITCH_INLINE int64_t scaled64(A position, B scale) {
  return floor(double(position) * __builtin_bit_cast(double, int64_t(scale)));
}

template <class A, class B>
STITCH_INLINE std::common_type_t<A, B> scaled_centre32(A position, B scale) {
  return floorf(fmaf(float(position) + 0.5f, __builtin_bit_cast(float, int32_t(scale)), -0.5f) + 0.5f);
}

// An index that came from a tensor. One out of range raises `fault`, and stands as 0 so that no access
// strays.
template <class Index>
struct CheckedIndex {
  Index value;
  bool valid;
};

template <bool kWrap, class Index>
STITCH_INLINE CheckedIndex<Index> check_index(int64_t index, int64_t extent, int32_t* fault) {
  if (kWrap && index < 0) index += extent;
  const bool valid = index >= 0 && index < extent;
  if (!valid) *fault = 1;
  return {valid ? Index(index) : Index(0), valid};
}

}  // namespace stitch
