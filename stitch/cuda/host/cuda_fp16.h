// The shim's <cuda_fp16.h>.
#pragma once

#include <shim/halves.h>

struct Float16Format {
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static float decode(uint16_t bits) {
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
    const uint32_t subnormal = __float_as_uint(float(int(magnitude)) * 0x1p-24f);
    return __uint_as_float((magnitude < 0x400 ? subnormal : normal) | uint32_t(bits & 0x8000) << 16);
  }

  static uint16_t encode(float value) {
    const float magnitude = fabsf(value);
    const uint32_t bits = __float_as_uint(magnitude);
    const uint32_t normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
    // Floats next to 0.5 are as far apart as float16's subnormals, so the sum does the rounding.
    const uint32_t subnormal = __float_as_uint(magnitude + 0.5f) - __float_as_uint(0.5f);
    const uint32_t finite = magnitude < 0x1p-14f ? subnormal : magnitude < 65520.0f ? normal : 0x7c00;
    return value != value ? 0x7fff : finite | (__float_as_uint(value) >> 16 & 0x8000);
  }
};

using __half = stitch::shim::Half<Float16Format>;
using __half2 = stitch::shim::Pair<__half>;
using half = __half;
using half2 = __half2;

STITCH_HALF_INTRINSICS(__half, __half2, half)
