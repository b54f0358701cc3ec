// A split-K GEMM for sm_90 that reduces through the workspace, for few tiles and a long K.
//
// Blocks leave float partial sums in the workspace, and a second kernel adds them in a fixed order and runs
// the epilogue. Unlike cluster split-K this can use every SM, and L2 moves a large tile faster than DSMEM
// does.
#pragma once

#include <stitch/gemm/sm90_awaited_tile.cuh>
#include <stitch/gemm/sm90_narrow_loop.cuh>

namespace stitch::sm90 {

// The partial sums. A piece is one consumer warp's 16 rows, in the order of its accumulator's registers.
template <class Loop, int kSplitK>
struct Partials {
  static constexpr int kPieces = Loop::kRows / 16, kQuads = 16 * Loop::kCols / 4;
  float4* data;
  int down;

  STITCH_DEVICE float4* piece(int row, int col, int split) const {
    return data + ((int64_t(col / Loop::kCols) * down + row / 16) * kSplitK + split) * kQuads;
  }
};

template <class Loop, int kSplitK>
__global__ void __launch_bounds__(Loop::kThreads, 1)
    split_k_gemm_kernel(const __grid_constant__ typename Loop::Operands operands,
                        const Partials<Loop, kSplitK> partials) {
  Loop& loop = shared_storage_in_register<Loop>();
  const int warp = warp_index();
  if (threadIdx.x == 0) init_main_loop(loop, operands);
  fence_mbarrier_init_and_sync<(Loop::kMulticastBlocks > 1)>();
  const int part = blockIdx.x / Loop::kMulticastBlocks, tile = part / kSplitK, split = part % kSplitK;
  const int down = ceil_div(operands.m, Loop::kSupertileRows);
  const Work work = Loop::tile_in_supertile(tile % down, tile / down, operands.k_tiles * split / kSplitK,
                                            operands.k_tiles * (split + 1) / kSplitK);
  typename Loop::State stage;
  if (warp < Partials<Loop, kSplitK>::kPieces) {
    typename Loop::Accumulator acc = {};
    loop.wait_for_previous_kernel();
    if (work.end_k_tile > work.first_k_tile) loop.consume(acc, warp / 4, operands, work, stage, [](int) {});
    if (const int row = work.row + 16 * warp; row < operands.m && work.col < operands.n) {
      float4* to = partials.piece(row, work.col, split) + threadIdx.x % 32;
#pragma unroll
      for (int i = 0; i < Loop::kCols / 2; i += 4) to[8 * i] = {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
    }
  } else if (warp == 4 * Loop::kConsumers) {
    loop.produce_first(operands, work, stage);
    loop.drain(stage);
  }
}

// The reduction's block is small, so that under PDL it can wait beside the GEMM's.
constexpr int kReduceThreads = 128, kReduceEpilogueThreads = 64;

template <class Body, class Loop, int kSplitK>
__global__ void __launch_bounds__(kReduceThreads + kReduceEpilogueThreads)
    split_k_reduce_kernel(const Body body, const Partials<Loop, kSplitK> partials, int m) {
  constexpr int kPitch = Loop::kCols + 8, kIterations = Loop::kCols / 32, kUnroll = kSplitK <= 4 ? 2 : 1;
  __shared__ __align__(16) float sums[16][kPitch];
  __shared__ Mbarrier ready;
  if (threadIdx.x == 0) ready.init(kReduceThreads);
  __syncthreads();
  pdl_launch_dependents_and_wait();
  const int row = blockIdx.x % partials.down * 16, col = blockIdx.x / partials.down * Loop::kCols;
  if (threadIdx.x >= kReduceThreads) {
    const AwaitedTile<Loop::kCols, typename Body::Index> tile{
        {sums[0], kPitch, row, col, min_of(16, m - row)}, &ready};
    run_awaited_epilogue<16, kReduceEpilogueThreads>(body, tile, threadIdx.x - kReduceThreads);
    return;
  }
#pragma unroll kUnroll
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    const int quad = iteration * kReduceThreads + threadIdx.x, lane = threadIdx.x % 32;
    const auto partial_of = [&](int split) { return load<4>(&partials.piece(row, col, split)[quad].x); };
    auto total = partial_of(0);
#pragma unroll
    for (int split = 1; split < kSplitK; ++split) total = total + partial_of(split);
    float* to = &sums[lane / 4][quad / 32 * 8 + lane % 4 * 2];
    *reinterpret_cast<float2*>(to) = {total[0], total[1]};
    *reinterpret_cast<float2*>(to + 8 * kPitch) = {total[2], total[3]};
  }
  ready.arrive();
}

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kSplitK>
class SplitKGemm : public Step {
  using Loop = LoopOf<Body, kTileM, kTileN, kStages, kMulticast>;
  static_assert(kTileM == 64 || kTileM == 128);

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    const auto matmul = body_.matmul();
    blocks_ = ceil_div(matmul.m, Loop::kSupertileRows) * ceil_div(matmul.n, Loop::kSupertileCols) *
              Loop::kMulticastBlocks * kSplitK;
    partials_ = {static_cast<float4*>(binding.workspace), int(ceil_div(matmul.m, 16))};
    pieces_ = partials_.down * ceil_div(matmul.n, kTileN);
    if (blocks_ == 0) return;
    operands_ = Loop::describe(matmul, window_of(body_));
    allow_shared_bytes(split_k_gemm_kernel<Loop, kSplitK>, sizeof(Loop));
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(split_k_gemm_kernel<Loop, kSplitK>,
               {blocks_, Loop::kThreads, sizeof(Loop), Loop::kMulticastBlocks}, stream, operands_, partials_);
    launch_pdl(split_k_reduce_kernel<Body, Loop, kSplitK>, {pieces_, kReduceThreads + kReduceEpilogueThreads},
               stream, body_, partials_, operands_.m);
  }

 private:
  typename Loop::Operands operands_{};
  Body body_{};
  Partials<Loop, kSplitK> partials_{};
  unsigned blocks_ = 0, pieces_ = 0;
};

}  // namespace stitch::sm90
