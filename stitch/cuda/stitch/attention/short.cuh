// Attention over a handful of keys, on CUDA cores. A tensor core's tile would be mostly padding.
//
// `kThreadsPerRow` neighbouring threads share a query, each with four of its columns.
#pragma once

#include <stitch/attention/problem.cuh>

namespace stitch {

constexpr int kShortAttentionBlock = 128;

template <class Body, int kThreadsPerRow>
__global__ void __launch_bounds__(kShortAttentionBlock) short_attention_kernel(const Body body) {
  const auto problem = body.attention();
  const int64_t rows = int64_t(problem.batch) * problem.queries * problem.heads;
  const int64_t wanted = (int64_t(blockIdx.x) * kShortAttentionBlock + threadIdx.x) / kThreadsPerRow;
  const typename Body::Index row = min_of(wanted, rows - 1);
  const int head = row % problem.heads, query = row / problem.heads % problem.queries,
            batch = row / problem.heads / problem.queries;
  const bool has_columns = threadIdx.x % kThreadsPerRow * 4 < Body::kHeadDim;
  const int col = has_columns ? threadIdx.x % kThreadsPerRow * 4 : 0, kv_head = head / problem.group();
  pdl_launch_dependents_and_wait();
  const Vec<float, 4> q = load<4>(problem.q.row(batch, head, query) + col);
  KeyByKey<Body> sums;
#pragma unroll 4
  for (int key = 0; key < problem.keys; ++key) {
    const auto terms = q * load<4>(problem.k.row(batch, kv_head, key) + col);
    const auto value = load<4>(problem.v.row(batch, kv_head, key) + col);
    float product = has_columns ? terms[0] + terms[1] + terms[2] + terms[3] : 0;
    for (int distance = 1; distance < kThreadsPerRow; distance *= 2)
      product += shuffle_xor(product, distance);
    const float score = masked(body, score_of<Body>(product), batch, head, query, key);
    sums.add(Body::kCausal && key > query ? kHiddenScore<Body> : score, value);
  }
  if (has_columns && wanted < rows) store<4>(problem.output.row(batch, head, query) + col, sums.result());
}

template <class Body, int kThreadsPerRow>
class ShortAttention : public Step {
 public:
  void prepare(const Binding& binding) override { body_ = Body::bind(binding); }

  void launch(cudaStream_t stream) const override {
    const auto problem = body_.attention();
    const int64_t threads = int64_t(problem.batch) * problem.queries * problem.heads * kThreadsPerRow;
    const unsigned blocks = ceil_div(threads, kShortAttentionBlock);
    launch_pdl(short_attention_kernel<Body, kThreadsPerRow>, {blocks, kShortAttentionBlock}, stream, body_);
  }

 private:
  Body body_{};
};

}  // namespace stitch
