// The shim's <cuda_bf16.h>.
#pragma once

#include <shim/halves.h>

struct BFloat16Format {
  static float decode(uint16_t bits) { return __uint_as_float(uint32_t(bits) << 16); }

  static uint16_t encode(float value) {
    const uint32_t bits = __float_as_uint(value);
    const uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return value != value ? 0x7fff : nearest_even;
  }
};

using __nv_bfloat16 = stitch::shim::Half<BFloat16Format>;
using __nv_bfloat162 = stitch::shim::Pair<__nv_bfloat16>;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

STITCH_HALF_INTRINSICS(__nv_bfloat16, __nv_bfloat162, bfloat16)
