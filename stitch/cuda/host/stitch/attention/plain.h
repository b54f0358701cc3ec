// The plain attention that stands in, on the CPU, for the tensor-core kernels. It calls the generated mask.
#pragma once

#include <stitch/attention/problem.cuh>

#include <vector>

namespace stitch::plain {

template <class Body>
void attend_row(const Body& body, int batch, int head, int query) {
  const auto problem = body.attention();
  const int kv_head = head / problem.group();
  std::vector<float> scores(Body::kCausal ? min_of(problem.keys, query + 1) : problem.keys);
  float row_max = -INFINITY, row_sum = 0, acc_o[Body::kHeadDim] = {};
  for (int key = 0; key < int(scores.size()); ++key) {
    const auto *q = problem.q.row(batch, head, query), *k = problem.k.row(batch, kv_head, key);
    float dot = 0;
#pragma omp simd reduction(+ : dot)
    for (int i = 0; i < Body::kHeadDim; ++i) dot += load(q + i) * load(k + i);
    scores[key] = masked(body, score_of<Body>(dot), batch, head, query, key);
    row_max = std::fmax(row_max, scores[key]);
  }
  for (int key = 0; key < int(scores.size()); ++key) {
    const float prob =
        Body::kSoftmax ? std::exp(scores[key] - (row_max == -INFINITY ? 0 : row_max)) : scores[key];
    const auto* v = problem.v.row(batch, kv_head, key);
    row_sum += prob;
    for (int i = 0; i < Body::kHeadDim; ++i) acc_o[i] += prob * load(v + i);
  }
  for (int i = 0; i < Body::kHeadDim; ++i)
    store(problem.output.row(batch, head, query) + i, acc_o[i] * normaliser<Body>(row_sum));
}

template <class Body>
class AttentionStep : public Step {
 public:
  void prepare(const Binding& binding) override { body_ = Body::bind(binding); }

  void launch(cudaStream_t stream) const override {
    shim::enqueue(stream, [body = body_] {
      const auto problem = body.attention();
      for (int batch = 0; batch < problem.batch; ++batch) {
        for (int head = 0; head < problem.heads; ++head) {
          for (int query = 0; query < problem.queries; ++query) attend_row(body, batch, head, query);
        }
      }
    });
  }

 private:
  Body body_{};
};

}  // namespace stitch::plain
