// The host twin of cuDNN's plans: plain loops over the problem as it is described.
#pragma once

#include <stitch/common/vec.cuh>
#include <stitch/cudnn/problem.cuh>

#include <vector>

namespace stitch::cudnn {

template <class T>
class PlainPlan : public Plan {
 public:
  explicit PlainPlan(const Problem& problem) : problem_(problem) {}

  void launch(const Addresses& addresses, cudaStream_t stream) const override {
    shim::enqueue(stream, [plan = *this, addresses] {
      const T* data[kMaxTensors];
      for (int i = 0; i < kMaxTensors; ++i) data[i] = static_cast<const T*>(addresses.tensors[i]);
      plan.problem_.operation == Operation::kConvolution ? plan.convolve(data) : plan.attend(data);
    });
  }

 private:
  // Calls `visit(index, offset)` for each element of `tensor` over the dimensions from `first` to `end`.
  template <class Visit>
  static void each(const Tensor& tensor, int first, int end, Visit visit) {
    int64_t index[kMaxRank] = {};
    for (int dim = first; dim >= first;) {
      int64_t offset = 0;
      for (dim = first; dim < end; ++dim) offset += index[dim] * tensor.strides[dim];
      visit(index, offset);
      for (dim = end - 1; dim >= first && ++index[dim] == tensor.shape[dim]; --dim) index[dim] = 0;
    }
  }

  void convolve(const T* const* data) const {
    const auto& [image, filters, result, _] = problem_.tensors;
    const int64_t channels = filters.shape[1], group_filters = filters.shape[0] / (image.shape[1] / channels);
    each(result, 0, problem_.rank, [&](const int64_t* out, int64_t to) {
      float sum = 0;
      each(filters, 2, problem_.rank, [&](const int64_t* tap, int64_t weight) {
        int64_t from = out[0] * image.strides[0] + out[1] / group_filters * channels * image.strides[1];
        bool inside = true;
        for (int dim = 2; dim < problem_.rank; ++dim) {
          const int64_t at = out[dim] * problem_.stride[dim - 2] + tap[dim] * problem_.dilation[dim - 2] -
                             problem_.padding[dim - 2];
          inside &= at >= 0 && at < image.shape[dim];
          from += at * image.strides[dim];
        }
        weight += out[1] * filters.strides[0];
        for (int64_t channel = 0; channel < channels; ++channel)
          sum += (inside ? load(data[0] + from + channel * image.strides[1]) : 0) *
                 load(data[1] + weight + channel * filters.strides[1]);
      });
      store(const_cast<T*>(data[2]) + to, sum);
    });
  }

  void attend(const T* const* data) const {
    const auto& [q, k, v, result] = problem_.tensors;
    each(q, 0, 3, [&](const int64_t* at, int64_t query) {
      const auto row = [&](const Tensor& x, int64_t position) {
        return at[0] * x.strides[0] + at[1] * x.shape[1] / q.shape[1] * x.strides[1] +
               position * x.strides[2];
      };
      std::vector<float> scores(problem_.causal ? min_of(at[2] + 1, k.shape[2]) : k.shape[2]);
      float largest = -INFINITY, total = 0;
      for (size_t key = 0; key < scores.size(); ++key) {
        for (int64_t i = 0; i < q.shape[3]; ++i)
          scores[key] += load(data[0] + query + i) * load(data[1] + row(k, key) + i);
        largest = max_of(largest, scores[key] *= problem_.scale);
      }
      for (float& score : scores) total += score = expf(score - largest);
      for (int64_t i = 0; i < v.shape[3]; ++i) {
        float sum = 0;
        for (size_t key = 0; key < scores.size(); ++key) sum += scores[key] * load(data[2] + row(v, key) + i);
        store(const_cast<T*>(data[3]) + row(result, at[2]) + i, sum / total);
      }
    });
  }

  Problem problem_;
};

inline Plan* make_plan(const Problem& problem, int) {
  if (problem.type == Type::kBf16) return new PlainPlan<bf16>(problem);
  if (problem.type == Type::kFp16) return new PlainPlan<fp16>(problem);
  return new PlainPlan<float>(problem);
}

}  // namespace stitch::cudnn
