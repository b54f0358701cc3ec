// Attention in full float32 as 3xTF32 (common/split_float.cuh): what the flash kernels share.
//
// A row in which a score or a result overflowed ends with non-finite sums, and is computed again with FMAs.
#pragma once

#include <stitch/attention/problem.cuh>
#include <stitch/common/split_float.cuh>

namespace stitch {

// Undoes the operands' scale, and remembers whether a score of either of the thread's rows was not finite. A
// mask, a function of the scores or the softmax could hide that.
struct OverflowGuard {
  float nan_or_zero[2] = {0, 0};

  template <int N>
  STITCH_DEVICE void unscale_scores(float (&scores)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      nan_or_zero[i / 2 % 2] = fmaf(scores[i], 0.0f, nan_or_zero[i / 2 % 2]);
      scores[i] *= kSplitProductScale;
    }
  }

  // Makes all of a row NaN if any of its scores or results is not finite. The whole warp calls it.
  template <int N>
  STITCH_DEVICE void unscale_results(float (&acc_o)[N]) {
    unscale_scores(acc_o);
#pragma unroll
    for (float& flag : nan_or_zero) {
      flag += shuffle_xor(flag, 1);
      flag += shuffle_xor(flag, 2);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) acc_o[i] += nan_or_zero[i / 2 % 2];
  }
};

// Four columns of one row of the result, with float32 FMAs in one thread.
template <class Body>
STITCH_DEVICE Vec<float, 4> attend_exactly(const Body& body, const Attention<float>& problem, int batch,
                                           int head, int query, int col) {
  const int kv_head = head / problem.group();
  const int keys = Body::kCausal ? min_of(problem.keys, query + 1) : problem.keys;
  const float* q = problem.q.row(batch, head, query);
  KeyByKey<Body> sums;
#pragma unroll 1
  for (int key = 0; key < keys && sums.row_sum == sums.row_sum; ++key) {
    const float* k = problem.k.row(batch, kv_head, key);
    Vec<float, 4> terms = 0.0f;
#pragma unroll 2
    for (int at = 0; at < Body::kHeadDim; at += 4) terms = terms + load<4>(q + at) * load<4>(k + at);
    const float score = score_of<Body>(terms[0] + terms[1] + (terms[2] + terms[3]));
    sums.add(masked(body, score, batch, head, query, key), load<4>(problem.v.row(batch, kv_head, key) + col));
  }
  return sums.result();
}

}  // namespace stitch
