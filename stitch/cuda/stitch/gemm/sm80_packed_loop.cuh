// The main loop of the weight-only quantised GEMMs that load by cp.async.
#pragma once

#include <stitch/gemm/packed_tile.cuh>

namespace stitch::sm80 {

struct PackedMmaSync {
  STITCH_DEVICE static void publish() {}

  template <class Tile, class Meanwhile>
  STITCH_DEVICE static void multiply(typename Tile::Accumulators& acc, const typename Tile::Rows& rows,
                                     const typename Tile::Weights& weights, int warp, Meanwhile meanwhile) {
    meanwhile();
    Tile::multiply(acc, rows, weights, warp);
  }
};

// One tile's product. `Mma` is PackedMmaSync or sm90::PackedWgmma.
template <class Format, int kTileM, int kTileN, int kWarpsN, int kWarpsK, int kStages,
          class Mma = PackedMmaSync>
struct PackedLoop {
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

  // Leaves `rows` rows from column `col` in the first of the `partials`. They are rows `source(i)` of A.
  template <class Source>
  STITCH_DEVICE void multiply(Storage& shared, int col, int rows, Source source) const {
    const int warp = threadIdx.x / 32, count = ceil_div(matmul.k_tiles(), kWarpsK);
    const auto fetch = [&](int stage) {
      if (stage < count) {
        auto& weights = shared.stages.weights[stage % kStages];
        load_strips<Format::kCodeBytes>(weights.codes[0][0], matmul.codes, stage, col);
        if constexpr (Format::kTableBytes > 0)
          load_strips<Format::kTableBytes>(weights.table[0][0], matmul.table, stage, col);
        load_rows(shared.stages.rows[stage % kStages], stage, rows, source);
      }
      cp_async_commit();
    };
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage);
    typename Tile::Accumulators acc = {};
    for (int stage = 0; stage < count; ++stage) {
      cp_async_wait<kStages - 2>();
      Mma::publish();
      __syncthreads();
      Mma::template multiply<Tile>(acc, shared.stages.rows[stage % kStages],
                                   shared.stages.weights[stage % kStages], warp,
                                   [&] { fetch(stage + kStages - 1); });
    }
    __syncthreads();
    Tile::store_partial(shared.partials, acc, warp);
    __syncthreads();
    if constexpr (kWarpsK > 1) {
      Tile::add_up(shared.partials, rows);
      __syncthreads();
    }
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

  template <class Source>
  STITCH_DEVICE void load_rows(typename Tile::Rows& to, int stage, int rows, Source source) const {
    constexpr int kChunks = 16 * kWarpsK;
#pragma unroll
    for (int first = 0; first < kTileM * kChunks; first += kThreads) {
      const unsigned item = first + threadIdx.x;
      const int row = item / kChunks, chunk = item % kChunks, k = 8 * (stage * kChunks + chunk);
      const bool is_inside = row < rows && k < matmul.k;
      if (row < kTileM)
        cp_async(to.lines[0] + Tile::swizzled(row, chunk),
                 matmul.a + (is_inside ? source(row) * matmul.pitch + k : 0), is_inside);
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads)
    packed_gemm_kernel(const __grid_constant__ Kernel kernel) {
  extern __shared__ __align__(1024) char dynamic_shared[];
  kernel.run(*reinterpret_cast<typename Kernel::Storage*>(dynamic_shared));
}

}  // namespace stitch::sm80
