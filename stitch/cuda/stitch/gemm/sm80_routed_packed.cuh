// The GEMM of a mixture of quantised experts, for every GPU from sm_80 on.
//
// A block takes one tile of rows that chose the same expert, and reads only that expert's codes. Beside what
// routing.cuh asks, its `Body` has `using Format`, and `packed()` gives the first expert's `PackedMatmul`.
#pragma once

#include <stitch/gemm/routing.cuh>
#include <stitch/gemm/sm80_packed_loop.cuh>
#if STITCH_ARCH == 90
#include <stitch/gemm/sm90_packed_wgmma.cuh>
#endif

namespace stitch::sm90 {
struct PackedWgmma;
}

namespace stitch::sm80 {

template <class Body, int kTileM, int kTileN, int kWarpsN, int kWarpsK, int kStages, bool kWgmma>
struct RoutedPackedKernel {
  using Loop = PackedLoop<typename Body::Format, kTileM, kTileN, kWarpsN, kWarpsK, kStages,
                          std::conditional_t<kWgmma, sm90::PackedWgmma, PackedMmaSync>>;
  using Routes = RoutingOf<Body, kTileM>;
  static constexpr int kThreads = Loop::kThreads;

  struct Storage {
    typename Loop::Storage loop;
    int sources[kTileM];
  };

  Routes routing;
  PackedMatmul<typename Body::Format> matmul;
  Body body;

  // There is a block for as many tiles as any routing can make.
  STITCH_DEVICE void run(Storage& shared) const {
    const int across = ceil_div(routing.matmul.n, kTileN);
    pdl_launch_dependents_and_wait();
    if (int(blockIdx.x) / across >= routing.tile_count()) return;
    const RowTile tile = routing.tile(blockIdx.x, across);
    for (int row = threadIdx.x; row < tile.rows; row += kThreads)
      shared.sources[row] = unsigned(routing.row_at(tile.first + row)) / Body::kRepeat;
    __syncthreads();
    const int col = tile.column * kTileN;
    Loop{matmul.of_group(tile.group)}.multiply(shared.loop, col, tile.rows,
                                               [&](int row) { return shared.sources[row]; });
    const RoutedTile<float, kTileN, typename Body::Index, Routes> output{
        {shared.loop.partials[0][0], Loop::Tile::kPitch, tile.first, col, tile.rows}, routing};
    run_epilogue<2>(body, output, threadIdx.x, kThreads);
  }
};

template <class Body, int kTileM, int kTileN, int kWarpsN, int kWarpsK, int kStages, bool kWgmma>
class RoutedPackedGemm : public Step {
  using Kernel = RoutedPackedKernel<Body, kTileM, kTileN, kWarpsN, kWarpsK, kStages, kWgmma>;
  static constexpr size_t kSharedBytes = sizeof(typename Kernel::Storage);
  static_assert(kStages >= 2 && kSharedBytes <= kMaxSharedBytes);

 public:
  void prepare(const Binding& binding) override {
    const Body body = Body::bind(binding);
    const auto matmul = body.matmul(binding.fault);
    kernel_ = {Kernel::Routes::in(binding.workspace, matmul), body.packed(), body};
    blocks_ = min_of(Kernel::Routes::most_tiles(matmul.m), matmul.m) * ceil_div(matmul.n, kTileN);
    allow_shared_bytes(packed_gemm_kernel<Kernel>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    if (blocks_ == 0) return;
    launch_routing(kernel_.routing, stream);
    launch_pdl(packed_gemm_kernel<Kernel>, {blocks_, Kernel::kThreads, kSharedBytes}, stream, kernel_);
  }

 private:
  Kernel kernel_{};
  unsigned blocks_ = 0;
};

}  // namespace stitch::sm80
