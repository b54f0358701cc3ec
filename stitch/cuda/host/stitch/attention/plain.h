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
  float top = -INFINITY, sum = 0, mixed[Body::kWidth] = {};
  for (int key = 0; key < int(scores.size()); ++key) {
    const auto *q = problem.q.row(batch, head, query), *k = problem.k.row(batch, kv_head, key);
    float dot = 0;
#pragma omp simd reduction(+ : dot)
    for (int i = 0; i < Body::kWidth; ++i) dot += load(q + i) * load(k + i);
    scores[key] = masked(body, score_of<Body>(dot), batch, head, query, key);
    top = std::fmax(top, scores[key]);
  }
  for (int key = 0; key < int(scores.size()); ++key) {
    const float weight = Body::kSoftmax ? std::exp(scores[key] - (top == -INFINITY ? 0 : top)) : scores[key];
    const auto* v = problem.v.row(batch, kv_head, key);
    sum += weight;
    for (int i = 0; i < Body::kWidth; ++i) mixed[i] += weight * load(v + i);
  }
  for (int i = 0; i < Body::kWidth; ++i)
    store(problem.output.row(batch, head, query) + i, mixed[i] * normaliser<Body>(sum));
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
