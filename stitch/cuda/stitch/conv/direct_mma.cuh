// The direct convolution's inner loop: an mma.sync GEMM whose im2col operand is gathered from shared memory.
#pragma once

#include <stitch/ptx/mma_sync.cuh>

namespace stitch {

STITCH_DEVICE uint32_t tf32_operand(float value) { return round_to_tf32(value); }

// Word `k` of a thread's `i`-th im2col row is `image[rows[i] + taps[k]]`. `Staged` says how `taps` and
// `filters` are ordered, and `acc` is as in ptx/mma_sync.cuh, for each 16 rows.
template <int kRowTiles, int kCols, class Staged>
STITCH_DEVICE void multiply_im2col(float (&acc)[kRowTiles][kCols / 2], const int (&rows)[2 * kRowTiles],
                                   const Staged& staged) {
  const int lane = threadIdx.x % 32;
  const auto multiply = [&](int k_step, bool has_first, bool has_second) {
    const int2 taps = *reinterpret_cast<const int2*>(staged.taps[k_step][lane % 4]);
    uint32_t a[kRowTiles][4];
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      a[i / 2][i % 2] = has_first ? staged.image[rows[i] + taps.x] : 0;
      a[i / 2][i % 2 + 2] = has_second ? staged.image[rows[i] + taps.y] : 0;
    }
#pragma unroll
    for (int pair = 0; pair < kCols / 16; ++pair) {
      const uint4 b = *reinterpret_cast<const uint4*>(staged.filters[k_step][pair][lane]);
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        mma<typename Staged::Operand>(acc[tile] + 8 * pair, a[tile], b.x, b.y);
        mma<typename Staged::Operand>(acc[tile] + 8 * pair + 4, a[tile], b.z, b.w);
      }
    }
  };
  constexpr int kWhole = Staged::kK / 8, kRest = Staged::kK % 8;
#pragma unroll 3
  for (int k_step = 0; k_step < kWhole; ++k_step) multiply(k_step, true, true);
  // Zeros on both sides, since an infinity times zero would be NaN.
  if constexpr (kRest > 0) multiply(kWhole, lane % 4 < kRest, lane % 4 + 4 < kRest);
}

}  // namespace stitch
