// RMSNorm as a kernel of its own, ahead of a GEMM that cannot fuse it. The rows go to the workspace's start.
#pragma once

#include <stitch/gemm/epilogue.cuh>

namespace stitch {

constexpr int kNormBlock = 256, kNormVector = 8;

template <class T>
size_t normed_rows_bytes(const Matmul<T>& matmul) {
  return ceil_div(matmul.m * matmul.k * sizeof(T), 256) * 256;
}

// A block takes a row. With `kAligned`, rows are contiguous and start on 16-byte boundaries.
template <class Body, bool kAligned, class T>
__global__ void __launch_bounds__(kNormBlock) norm_rows_kernel(const Matmul<T> matmul, T* normed) {
  pdl_launch_dependents_and_wait();
  const RowGroup<kNormBlock, kNormBlock, true> group(matmul.m);
  const int64_t stride = matmul.a.transposed ? matmul.a.pitch : 1;
  const T* row = matmul.a.data + group.row * (matmul.a.transposed ? 1 : matmul.a.pitch);
  const auto chunk = [&](int64_t at) {
    if constexpr (kAligned)
      return load<kNormVector>(row + at);
    else
      return per_element<kNormVector>([&](int element) { return load(row + (at + element) * stride); });
  };
  float squares = 0;
  for (int64_t at = group.rank * kNormVector; at < matmul.k; at += kNormBlock * kNormVector) {
    const auto values = chunk(at);
#pragma unroll
    for (int element = 0; element < kNormVector; ++element) squares += values[element] * values[element];
  }
  const float scale = Body::row_scale(group.template total<Sum<float>>(squares));
  for (int64_t at = group.rank * kNormVector; at < matmul.k; at += kNormBlock * kNormVector)
    store<kNormVector>(normed + group.row * matmul.k + at, chunk(at) * scale);
}

// The body that the GEMM gets: A is the normalised rows, and its workspace follows them.
template <class Body>
struct Normed : Body {
  const typename Body::Element* normed_rows;

  static Normed bind(const Binding& binding) {
    const Body body = Body::bind(binding);
    const char* start = static_cast<char*>(binding.workspace) - normed_rows_bytes(body.matmul());
    return {body, reinterpret_cast<const typename Body::Element*>(start)};
  }

  Matmul<typename Body::Element> matmul() const {
    auto changed = Body::matmul();
    changed.a = {normed_rows, changed.k};
    return changed;
  }
};

// `Gemm` is a GEMM step of `Normed<Body>`.
template <class Body, bool kAligned, class Gemm>
class RmsNormThen : public Step {
  using T = typename Body::Element;

 public:
  void prepare(const Binding& binding) override {
    matmul_ = Body::bind(binding).matmul();
    normed_ = static_cast<T*>(binding.workspace);
    Binding rest = binding;
    rest.workspace = static_cast<char*>(binding.workspace) + normed_rows_bytes(matmul_);
    gemm_.prepare(rest);
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(norm_rows_kernel<Body, kAligned, T>, {unsigned(matmul_.m), kNormBlock}, stream, matmul_,
               normed_);
    gemm_.launch(stream);
  }

 private:
  Matmul<T> matmul_{};
  T* normed_ = nullptr;
  Gemm gemm_;
};

}  // namespace stitch
