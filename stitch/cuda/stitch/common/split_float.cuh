// Float32 products on the tensor cores, from operands that are split into a high and a low part.
//
// The high part is the nearest TF32, and the low part is the rest, so a·b = aₕbₕ + (aₗbₕ + aₕbₗ) but for a
// term under 2⁻²² of it. Both parts have float32's exponent, so no scale depends on the data. Operands are
// first multiplied by `kSplitScale`, after which no part of any float32 is subnormal.
//
// What is left is overflow: a huge or non-finite operand or product. Each gives a non-finite sum, and a
// kernel computes those again with float32 FMAs.
#pragma once

#include <stitch/ptx/mma_sync.cuh>

namespace stitch {

constexpr float kSplitScale = 0x1p24f, kSplitProductScale = 1 / (kSplitScale * kSplitScale);

// How the two cross terms are multiplied. Each takes a TF32 MMA, which makes 3xTF32. Or they are `kPaired` in
// one bf16 MMA of twice the K, which is as fast as one of those, and errs by 7·10⁻⁷ of each product.
enum class CrossTerms { kSeparate, kPaired };

enum class Side { kA, kB };

// The words that the MMAs take. With paired cross terms, `low` holds A's (low, whole) or B's (whole, low).
struct SplitFloat {
  uint32_t high, low;
};

template <CrossTerms kCrossTerms, Side kSide>
STITCH_DEVICE SplitFloat split(float value) {
  const float scaled = value * kSplitScale;
  const uint32_t high = round_to_tf32(scaled);
  const float low = scaled - __uint_as_float(high);
  if constexpr (kCrossTerms == CrossTerms::kSeparate)
    return {high, __float_as_uint(low)};
  else
    return {high, kSide == Side::kA ? pack_pair<bf16>(low, scaled) : pack_pair<bf16>(scaled, low)};
}

// Either operand of 3xTF32.
STITCH_DEVICE SplitFloat split_3xtf32(float value) { return split<CrossTerms::kSeparate, Side::kA>(value); }

// mma.sync of float32 operands. The cross terms have sums of their own, which truncate far less.
STITCH_DEVICE void mma_3xtf32(float* sums, float* cross_terms, const Vec<float, 4>& a, float b0, float b1) {
  uint32_t high[4], low[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const SplitFloat parts = split_3xtf32(a[i]);
    high[i] = parts.high, low[i] = parts.low;
  }
  const SplitFloat first = split_3xtf32(b0), second = split_3xtf32(b1);
  mma<float>(cross_terms, low, first.high, second.high);
  mma<float>(sums, high, first.high, second.high);
  mma<float>(cross_terms, high, first.low, second.low);
}

STITCH_DEVICE bool is_finite(float value) { return fabsf(value) < INFINITY; }

// Replaces each non-finite one of `sums` by `exact(its index)`. They stay in registers.
template <int N, class Exact>
STITCH_DEVICE void redo_overflows(float (&sums)[N], Exact exact) {
  static_assert(N <= 64);
  bool all_finite = true;
#pragma unroll
  for (int i = 0; i < N; ++i) all_finite &= is_finite(sums[i]);
  if (all_finite) return;
  uint64_t wrong = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) wrong |= uint64_t(!is_finite(sums[i])) << i;
#pragma unroll 1
  for (int index = 0; index < N; ++index) {
    if (!(wrong >> index & 1)) continue;
    const float sum = exact(index);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = i == index ? sum : sums[i];
  }
}

}  // namespace stitch
