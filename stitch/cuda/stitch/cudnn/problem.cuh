// A convolution or an attention, as cuDNN is asked for it.
//
// A build's carried copy of this file is linked with today's runtime/cudnn.cpp, so it must keep its layout.
#pragma once

#include <stitch/step.cuh>

#include <type_traits>

namespace stitch::cudnn {

constexpr int kMaxRank = 5, kMaxTensors = 4;
constexpr size_t kWorkspaceBytes = 32 << 20;

enum class Operation { kConvolution, kAttention };
enum class Type { kFloat, kFp16, kBf16 };

template <class T>
constexpr Type kTypeOf = std::is_same_v<T, bf16>   ? Type::kBf16
                         : std::is_same_v<T, fp16> ? Type::kFp16
                                                   : Type::kFloat;

struct Tensor {
  int64_t shape[kMaxRank], strides[kMaxRank];

  bool operator==(const Tensor&) const = default;
};

struct Problem {
  Operation operation;
  Type type;
  int rank;
  // The image, the filters and the result, in PyTorch's order of dimensions. Or Q, K, V and the result.
  Tensor tensors[kMaxTensors];
  int64_t stride[kMaxRank - 2] = {}, padding[kMaxRank - 2] = {}, dilation[kMaxRank - 2] = {};
  bool allow_tf32 = false;
  float scale = 1;
  bool causal = false;

  int tensor_count() const { return operation == Operation::kConvolution ? 3 : 4; }
  bool operator==(const Problem&) const = default;
};

// Where the tensors lie, in their order.
struct Addresses {
  const void* tensors[kMaxTensors];
  void* workspace;
};

struct Plan {
  virtual ~Plan() = default;
  virtual void launch(const Addresses& addresses, cudaStream_t stream) const = 0;
};

}  // namespace stitch::cudnn
