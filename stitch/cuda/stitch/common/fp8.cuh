// The 8-bit floats E4M3 and E5M2, and their conversions. CUDA's own header for them is slow to compile.
// As in PyTorch, E4M3 saturates at 448, and E5M2 overflows to infinity.
#pragma once

#include <stitch/step.cuh>

#include <cmath>
#include <type_traits>

namespace stitch {

template <int kExponentBits>
struct Fp8 {
  static constexpr int kFractionBits = 7 - kExponentBits, kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr bool kHasInfinity = kExponentBits == 5;

  uint8_t bits;

  __device__ __forceinline__ static uint32_t encode(float value) {
    constexpr int kDropped = 23 - kFractionBits;
    const uint32_t sign = __float_as_uint(value) >> 24 & 0x80;
    if (value != value) return sign | 0x7f;
    const float size = fminf(fabsf(value), kHasInfinity ? 65536.0f : 448.0f);
    if (size < __uint_as_float((128 - kBias) << 23)) {
      // Adding a float whose last place is one subnormal step rounds to such steps.
      constexpr uint32_t kShifter = (128 - kBias + kDropped) << 23;
      return sign | (__float_as_uint(__fadd_rn(size, __uint_as_float(kShifter))) - kShifter);
    }
    const uint32_t rebased = __float_as_uint(size) - ((127 - kBias) << 23);
    return sign | (rebased + (1u << (kDropped - 1)) - 1 + (rebased >> kDropped & 1)) >> kDropped;
  }

  // Two floats as two bytes, the first in the low one.
  __device__ __forceinline__ static uint16_t encode(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    if constexpr (!kHasInfinity) {
      uint16_t pair;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
      return pair;
    }
#endif
    return encode(low) | encode(high) << 8;
  }

  __device__ __forceinline__ float decode() const {
    // E5M2 is the high byte of a float16.
    if constexpr (kHasInfinity) return __half2float(__ushort_as_half(bits << 8));
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(bits)));
    return __half2float(__ushort_as_half(uint16_t(pair)));
#else
    // In a float16's places, the same bits are 2^8 times too small, subnormals included.
    const float value = 256 * __half2float(__ushort_as_half((bits & 0x80) << 8 | (bits & 0x7f) << 7));
    return (bits & 0x7f) == 0x7f ? NAN : value;
#endif
  }
};

using e4m3 = Fp8<4>;
using e5m2 = Fp8<5>;

template <class T>
constexpr bool kIsFp8 = std::is_same_v<T, e4m3> || std::is_same_v<T, e5m2>;

}  // namespace stitch
