// A fallback step, which PyTorch runs through a callback. Verification refuses it in a file that must
// compute.
#pragma once

#include <stitch/common/index.cuh>
#include <stitch/step.cuh>

#include <vector>

namespace stitch {

struct FallbackTensor {
  const void* data;
  const char* dtype;
  std::vector<int64_t> shape, strides;
};

// The last tensor is the result.
void run_in_pytorch(const char* code, const std::vector<FallbackTensor>& tensors, cudaStream_t stream);

template <class Body>
struct FallbackStep : Step {
  std::vector<FallbackTensor> tensors;

  void prepare(const Binding& binding) override { tensors = Body::bind(binding).tensors(); }
  void launch(cudaStream_t stream) const override { run_in_pytorch(Body::kCode, tensors, stream); }
  // PyTorch may allocate, or wait for the device.
  bool can_be_replayed() const override { return false; }
};

}  // namespace stitch
