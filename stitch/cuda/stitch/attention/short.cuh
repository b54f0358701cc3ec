// Attention over a handful of keys, in plain float arithmetic. A tensor core's tile would be mostly padding.
//
// `kTeam` neighbouring threads share a query, each with four of its columns.
#pragma once

#include <stitch/attention/problem.cuh>

namespace stitch {

constexpr int kShortAttentionBlock = 128;

template <class Body, int kTeam>
__global__ void __launch_bounds__(kShortAttentionBlock) short_attention_kernel(const Body body) {
  const auto problem = body.attention();
  const int64_t rows = int64_t(problem.batch) * problem.queries * problem.heads;
  const int64_t wanted = (int64_t(blockIdx.x) * kShortAttentionBlock + threadIdx.x) / kTeam;
  const typename Body::Index row = min_of(wanted, rows - 1);
  const int head = row % problem.heads, query = row / problem.heads % problem.queries,
            batch = row / problem.heads / problem.queries;
  const bool has_columns = threadIdx.x % kTeam * 4 < Body::kWidth;
  const int col = has_columns ? threadIdx.x % kTeam * 4 : 0, kv_head = head / problem.group();
  pdl_launch_dependents_and_wait();
  const Vec<float, 4> q = load<4>(problem.q.row(batch, head, query) + col);
  Vec<float, 4> mixed = 0.0f;
  float top = -INFINITY, sum = 0;
#pragma unroll 4
  for (int key = 0; key < problem.keys; ++key) {
    const auto terms = q * load<4>(problem.k.row(batch, kv_head, key) + col);
    const auto value = load<4>(problem.v.row(batch, kv_head, key) + col);
    float product = has_columns ? terms[0] + terms[1] + terms[2] + terms[3] : 0;
    for (int distance = 1; distance < kTeam; distance *= 2) product += shuffle_xor(product, distance);
    float weight = masked(body, score_of<Body>(product), batch, head, query, key);
    if (Body::kCausal && key > query) weight = kHiddenScore<Body>;
    if constexpr (Body::kSoftmax) {
      const float peak = fmaxf(top, weight), factor = peak == top ? 1.0f : expf(top - peak);
      weight = expf(weight - (peak == -INFINITY ? 0.0f : peak));
      mixed = mixed * factor;
      sum = sum * factor + weight;
      top = peak;
    }
    mixed = mixed + value * weight;
  }
  if (has_columns && wanted < rows)
    store<4>(problem.output.row(batch, head, query) + col, mixed * normaliser<Body>(sum));
}

template <class Body, int kTeam>
class ShortAttention : public Step {
 public:
  void prepare(const Binding& binding) override { body_ = Body::bind(binding); }

  void launch(cudaStream_t stream) const override {
    const auto problem = body_.attention();
    const int64_t threads = int64_t(problem.batch) * problem.queries * problem.heads * kTeam;
    const unsigned blocks = ceil_div(threads, kShortAttentionBlock);
    launch_pdl(short_attention_kernel<Body, kTeam>, {blocks, kShortAttentionBlock}, stream, body_);
  }

 private:
  Body body_{};
};

}  // namespace stitch
