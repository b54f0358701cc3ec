// The host twin of Fp8FlashAttention. It rounds the weights to E4M3 as that does.
#pragma once

#include <stitch/attention/fp8_problem.cuh>

#include <vector>

namespace stitch::sm90 {

template <class Body>
class Fp8FlashAttention : public Step {
  using Problem = Fp8Attention<typename Body::Output>;

 public:
  void prepare(const Binding& binding) override { problem_ = Body::bind(binding).attention(); }

  void launch(cudaStream_t stream) const override {
    shim::enqueue(stream, [problem = problem_] {
      for (int head = 0; head < problem.batch * problem.heads; ++head) {
        for (int query = 0; query < problem.queries; ++query)
          attend(problem, head / problem.heads, head % problem.heads, query);
      }
    });
  }

 private:
  static void attend(const Problem& problem, int batch, int head, int query) {
    const int kv_head = head / problem.group();
    const float* scales = problem.scales + 2 * (batch * problem.heads + head);
    std::vector<float> scores(Body::kCausal ? min_of(problem.keys, query + 1) : problem.keys);
    float top = -INFINITY, sum = 0, output[kFp8HeadDim] = {};
    for (int key = 0; key < int(scores.size()); ++key) {
      const e4m3 *q = problem.q.row(batch, head, query), *k = problem.k.row(batch, kv_head, key);
      for (int i = 0; i < kFp8HeadDim; ++i) scores[key] += load(q + i) * load(k + i);
      top = std::fmax(top, scores[key] *= scales[0] * Body::kScale);
    }
    for (int key = 0; key < int(scores.size()); ++key) {
      const float weight = 64 * std::exp(scores[key] - top), rounded = op::cast<e4m3>(weight);
      const int place = key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
      sum += weight;
      for (int i = 0; i < kFp8HeadDim; ++i)
        output[i] += rounded * load(problem.v.row(batch, kv_head, i) + place);
    }
    for (int i = 0; i < kFp8HeadDim; ++i)
      store(problem.output.row(batch, head, query) + i, output[i] * scales[1] / sum);
  }

  Problem problem_{};
};

}  // namespace stitch::sm90
