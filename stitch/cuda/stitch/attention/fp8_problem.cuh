// The problem of attention in FP8.
//
// Its `Body` has `using Output`, `kScale`, `kCausal`, `bind`, and `Fp8Attention<Output> attention() const`.
#pragma once

#include <stitch/attention/problem.cuh>

namespace stitch {

constexpr int kFp8HeadDim = 128;

// FP8 wgmma cannot transpose, so V comes as [batch, head, head dimension, key], padded to 16 keys. Each 16
// lie in the order 0, 1, 8, 9, 2, 3, 10, 11 and so on, which makes a thread's scores its own A fragment.
// `scales` is [batch, head, 2]: the factor of the scores, and that of the output.
template <class T>
struct Fp8Attention {
  Heads<const e4m3> q, k, v;
  Heads<T> output;
  const float* scales;
  int batch, heads, kv_heads, queries, keys;

  STITCH_INLINE int group() const { return heads / kv_heads; }
};

}  // namespace stitch
