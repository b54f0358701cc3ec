// The host twin of SplitKGemm. It writes as much workspace as that does.
#pragma once

#include <stitch/gemm/plain.h>

namespace stitch::sm90 {

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kSplitK>
class SplitKGemm : public plain::TiledGemm<Body, float, 16, kTileN> {
  using Base = plain::TiledGemm<Body, float, 16, kTileN>;

 public:
  void prepare(const Binding& binding) override {
    Base::prepare(binding);
    const auto matmul = Body::bind(binding).matmul();
    partials_ = static_cast<float*>(binding.workspace);
    count_ = ceil_div(matmul.m, 16) * 16 * ceil_div(matmul.n, kTileN) * kTileN * kSplitK;
  }

  void launch(cudaStream_t stream) const override {
    shim::enqueue(stream, [partials = partials_, count = count_] { std::fill_n(partials, count, NAN); });
    Base::launch(stream);
  }

 private:
  float* partials_ = nullptr;
  int64_t count_ = 0;
};

}  // namespace stitch::sm90
