// The host twin of CublasLtCall.
#pragma once

#include <stitch/gemm/plain.h>

namespace stitch {

template <class T, class Output = T, bool kFastAccumulation = false>
class CublasLtCall {
 public:
  void prepare(const Matmul<T>& matmul, const LibraryEpilogue<Output>& epilogue, int, void*) {
    matmul_ = matmul;
    epilogue_ = epilogue;
  }

  void launch(cudaStream_t stream) const {
    shim::enqueue(stream, [matmul = matmul_, epilogue = epilogue_] {
      for (int64_t batch = 0; batch < matmul.batch; ++batch) {
        const auto result = plain::multiply(matmul, batch);
        for (int64_t i = 0; i < matmul.m * matmul.n; ++i) {
          const int64_t at =
              batch * epilogue.output.batch_stride + i / matmul.n * epilogue.output.pitch + i % matmul.n;
          Wide<T> value = result[i] * epilogue.scale;
          if (epilogue.row_scales)
            value *= epilogue.row_scales[epilogue.scales_are_vectors ? i / matmul.n : 0];
          if (epilogue.col_scales)
            value *= epilogue.col_scales[epilogue.scales_are_vectors ? i % matmul.n : 0];
          if (epilogue.bias) value += load(epilogue.bias + i % matmul.n);
          if (epilogue.residual) value += load(epilogue.residual + at);
          if (epilogue.activation == Activation::kRelu) value = op::relu(value);
          if (epilogue.activation == Activation::kGeluTanh) value = op::gelu_tanh(value);
          store(epilogue.output.data + at, value);
        }
      }
    });
  }

 private:
  Matmul<T> matmul_{};
  LibraryEpilogue<Output> epilogue_{};
};

}  // namespace stitch
