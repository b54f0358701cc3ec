// A weight-only quantised GEMM for every GPU from sm_80 on, with cp.async and mma.sync.
#pragma once

#include <stitch/gemm/sm80_packed_loop.cuh>

namespace stitch::sm80 {

template <class Body, int kTileM, int kTileN, int kWarpsN, int kWarpsK, int kStages>
struct PackedGemmKernel {
  using Loop = PackedLoop<typename Body::Format, kTileM, kTileN, kWarpsN, kWarpsK, kStages>;
  using Storage = typename Loop::Storage;
  static constexpr int kThreads = Loop::kThreads;

  PackedMatmul<typename Body::Format> matmul;
  Body body;

  STITCH_DEVICE void run(Storage& shared) const {
    const int down = ceil_div(matmul.m, kTileM), row = blockIdx.x % down * kTileM;
    const int col = blockIdx.x / down * kTileN, rows = min_of(kTileM, matmul.m - row);
    pdl_launch_dependents_and_wait();
    Loop{matmul}.multiply(shared, col, rows, [&](int own) { return row + own; });
    const OutputTile<float, kTileN, typename Body::Index> tile{shared.partials[0][0], Loop::Tile::kPitch, row,
                                                               col, rows};
    run_epilogue<2>(body, tile, threadIdx.x, kThreads);
  }
};

template <class Body, int kTileM, int kTileN, int kWarpsN, int kWarpsK, int kStages>
class PackedGemm : public Step {
  using Kernel = PackedGemmKernel<Body, kTileM, kTileN, kWarpsN, kWarpsK, kStages>;
  static constexpr size_t kSharedBytes = sizeof(typename Kernel::Storage);
  static_assert(kStages >= 2 && kSharedBytes <= kMaxSharedBytes);

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    kernel_ = {body.matmul(), body};
    blocks_ = ceil_div(kernel_.matmul.m, kTileM) * ceil_div(kernel_.matmul.n, kTileN);
    allow_shared_bytes(packed_gemm_kernel<Kernel>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(packed_gemm_kernel<Kernel>, {blocks_, Kernel::kThreads, kSharedBytes}, stream, kernel_);
  }

 private:
  Kernel kernel_{};
  unsigned blocks_ = 0;
};

}  // namespace stitch::sm80
