// A weight-only quantised GEMM for every GPU from sm_80 on, with cp.async and mma.sync.
#pragma once

#include <stitch/gemm/packed_tile.cuh>

namespace stitch::sm80 {

template <class Body, int kTileM, int kTileN, int kWarpsN, int kWarpsK, int kStages>
struct PackedGemmKernel {
  using Format = typename Body::Format;
  using Tile = PackedTile<Format, kTileM, kTileN, kWarpsN, kWarpsK>;
  static constexpr int kThreads = Tile::kThreads;

  union Storage {
    struct {
      typename Tile::Rows rows[kStages];
      typename Tile::Weights weights[kStages];
    } stages;
    typename Tile::Partials partials;
  };

  PackedMatmul<Format> matmul;
  Body body;

  STITCH_DEVICE void run(Storage& shared) const {
    const int warp = threadIdx.x / 32, down = ceil_div(matmul.m, kTileM);
    const int row = blockIdx.x % down * kTileM, col = blockIdx.x / down * kTileN;
    const int rows = min_of(kTileM, matmul.m - row), count = ceil_div(matmul.k_tiles(), kWarpsK);
    const auto fetch = [&](int stage) {
      if (stage < count) {
        auto& weights = shared.stages.weights[stage % kStages];
        load_strips<Format::kCodeBytes>(weights.codes[0][0], matmul.codes, stage, col);
        if constexpr (Format::kTableBytes > 0)
          load_strips<Format::kTableBytes>(weights.table[0][0], matmul.table, stage, col);
        load_rows(shared.stages.rows[stage % kStages], stage, row, rows);
      }
      cp_async_commit();
    };
    pdl_launch_dependents_and_wait();
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage);
    typename Tile::Accumulators acc = {};
    for (int stage = 0; stage < count; ++stage) {
      cp_async_wait<kStages - 2>();
      __syncthreads();
      fetch(stage + kStages - 1);
      Tile::multiply(acc, shared.stages.rows[stage % kStages], shared.stages.weights[stage % kStages], warp);
    }
    __syncthreads();
    Tile::store_partial(shared.partials, acc, warp);
    __syncthreads();
    if constexpr (kWarpsK > 1) {
      Tile::add_up(shared.partials, rows);
      __syncthreads();
    }
    const OutputTile<float, kTileN, typename Body::Index> tile{shared.partials[0][0], Tile::kPitch, row, col,
                                                               rows};
    run_epilogue<2>(body, tile, threadIdx.x, kThreads);
  }

 private:
  template <int kBytes>
  STITCH_DEVICE void load_strips(char* to, const void* all, int stage, int col) const {
    constexpr int kRun = Tile::kTileStrips * kBytes;
    const int64_t pitch = matmul.strips() * kBytes, start = int64_t(col / kStripCols) * kBytes;
#pragma unroll
    for (int first = 0; first < kWarpsK * kRun; first += 16 * kThreads) {
      const unsigned at = first + 16 * threadIdx.x;
      const int k_tile = stage * kWarpsK + at / kRun;
      const bool is_inside = k_tile < matmul.k_tiles() && start + at % kRun < pitch;
      if (at < kWarpsK * kRun)
        cp_async(to + at,
                 static_cast<const char*>(all) + (is_inside ? k_tile * pitch + start + at % kRun : 0),
                 is_inside);
    }
  }

  STITCH_DEVICE void load_rows(typename Tile::Rows& to, int stage, int first_row, int rows) const {
    constexpr int kChunks = 16 * kWarpsK;
#pragma unroll
    for (int first = 0; first < kTileM * kChunks; first += kThreads) {
      const unsigned item = first + threadIdx.x;
      const int row = item / kChunks, chunk = item % kChunks, k = 8 * (stage * kChunks + chunk);
      const bool is_inside = row < rows && k < matmul.k;
      if (row < kTileM)
        cp_async(to.lines[0] + Tile::swizzled(row, chunk),
                 matmul.a + (is_inside ? (first_row + row) * matmul.pitch + k : 0), is_inside);
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads)
    packed_gemm_kernel(const __grid_constant__ Kernel kernel) {
  extern __shared__ __align__(1024) char dynamic_shared[];
  kernel.run(*reinterpret_cast<typename Kernel::Storage*>(dynamic_shared));
}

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
