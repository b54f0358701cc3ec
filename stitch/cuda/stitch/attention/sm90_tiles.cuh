// What the attention kernels of sm_90 share: tiles of Q, K and V as TMA stores them and wgmma reads them.
#pragma once

#include <stitch/attention/problem.cuh>
#include <stitch/ptx/warp.cuh>
#include <stitch/ptx/wgmma.cuh>

namespace stitch::sm90 {

template <class Body>
struct AttentionTiles {
  using T = typename Body::Element;
  static constexpr int kKBlock = kTileRowElements<T>, kKBlocks = ceil_div(Body::kHeadDim, kKBlock);
  static constexpr int kPaddedHeadDim = kKBlocks * kKBlock, kMmaK = kKBlock / 4,
                       kKSteps = ceil_div(Body::kHeadDim, kMmaK);
  // P V leaves out the padding, where there is a wgmma of that width.
  static constexpr int kResultCols =
      kIsHalf<T> && (16 * kKSteps <= 96 || 16 * kKSteps == 160) ? 16 * kKSteps : kPaddedHeadDim;

  template <int kRows>
  using Tile = T[kKBlocks][kRows][kKBlock];
  using OutputStage = T[16][64];

  CUtensorMap q_map, k_map, v_map;

  template <class Loaded>
  void describe(const Attention<T>& problem, int tile_queries, int tile_keys) {
    const auto map = [&](const auto& heads, int count, int length, int tile_rows) {
      return tensor_map(reinterpret_cast<const Loaded*>(heads.data),
                        {Body::kHeadDim, length, count, problem.batch},
                        {heads.position_stride, heads.head_stride, heads.batch_stride}, tile_rows);
    };
    q_map = map(problem.q, problem.heads, problem.queries, tile_queries);
    k_map = map(problem.k, problem.kv_heads, problem.keys, tile_keys);
    v_map = map(problem.v, problem.kv_heads, problem.keys, tile_keys);
  }

  STITCH_DEVICE void prefetch_maps() const {
    prefetch_tensor_map(q_map);
    prefetch_tensor_map(k_map);
    prefetch_tensor_map(v_map);
  }

  // Starts a load, and arrives at `full` once.
  template <int kRows>
  STITCH_DEVICE static void load_tile(Tile<kRows>& tile, Mbarrier& full, const CUtensorMap& map, int position,
                                      int head, int batch) {
    full.arrive_expect_tx(sizeof(tile));
#pragma unroll
    for (int k_block = 0; k_block < kKBlocks; ++k_block)
      tma_load(tile[k_block], map, full, kKBlock * k_block, position, head, batch);
  }

  // What the descriptor of a tile of `kRows` advances by to reach its `k_step`-th 32 bytes of K.
  template <int kRows>
  STITCH_DEVICE static int offset_of(int k_step) {
    return k_step / 4 * kRows * 8 + k_step % 4 * 2;
  }

  // Eight columns of a row. They are swizzled, so that a column meets every bank.
  STITCH_DEVICE static T* piece_of(OutputStage& stage, int row, int piece) {
    return &stage[row][8 * (piece ^ row % 8)];
  }

  // A warp's 16 rows go through shared memory, 64 columns at a time, to leave in 16-byte pieces.
  STITCH_DEVICE static void write_halves(OutputStage& output_stage, const float (&acc_o)[kResultCols / 2],
                                         const Attention<T>& problem, int batch, int head, int first_query) {
    const int lane = threadIdx.x % 32;
    uint32_t words[kResultCols / 4];
    pack_fragment<T>(words, acc_o);
#pragma unroll
    for (int k_block = 0; k_block < kKBlocks; ++k_block) {
#pragma unroll
      for (int k_step = 0; k_step < min_of(4, kResultCols / 16 - 4 * k_block); ++k_step)
        stmatrix_x4(piece_of(output_stage, lane % 16, 2 * k_step + lane / 16),
                    words + 16 * k_block + 4 * k_step);
      __syncwarp();
#pragma unroll
      for (int iteration = 0; iteration < 4; ++iteration) {
        const int row = 4 * iteration + lane / 8, col = 64 * k_block + lane % 8 * 8;
        const uint4 piece = *reinterpret_cast<const uint4*>(piece_of(output_stage, row, lane % 8));
        if (first_query + row < problem.queries && col < Body::kHeadDim)
          *reinterpret_cast<uint4*>(problem.output.row(batch, head, first_query + row) + col) = piece;
      }
      __syncwarp();
    }
  }
};

}  // namespace stitch::sm90
