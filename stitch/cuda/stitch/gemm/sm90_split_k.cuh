// A matmul with few tiles and a long depth, which several blocks divide. They leave their float sums in the
// workspace, and a second kernel adds those in a fixed order and runs the epilogue. Unlike a cluster, this
// can use every SM, and L2 moves a large tile faster than distributed shared memory does.
#pragma once

#include <stitch/gemm/sm90_awaited_tile.cuh>
#include <stitch/gemm/sm90_main_loop.cuh>

namespace stitch::sm90 {

// A piece is one consumer warp's 16 rows, in the order of its registers.
template <class Loop, int kSplitK>
struct Partials {
  static constexpr int kPieces = Loop::kRows / 16, kQuads = 16 * Loop::kCols / 4;
  float4* data;
  int down;

  STITCH_DEVICE float4* piece(int row, int col, int part) const {
    return data + ((int64_t(col / Loop::kCols) * down + row / 16) * kSplitK + part) * kQuads;
  }
};

template <class Loop, int kSplitK>
__global__ void __launch_bounds__(Loop::kThreads, 1)
    split_k_gemm_kernel(const __grid_constant__ typename Loop::Operands operands,
                        const Partials<Loop, kSplitK> partials) {
  Loop& loop = held_shared_storage<Loop>();
  const int warp = warp_index();
  if (threadIdx.x == 0) loop.init(operands);
  publish_barriers<Loop::kPair == 2>();
  const int pair = blockIdx.x / Loop::kPair, tile = pair / kSplitK, part = pair % kSplitK;
  const int down = ceil_div(operands.m, Loop::kPairRows);
  const Work work = Loop::tile_of_pair(tile % down, tile / down, operands.k_tiles * part / kSplitK,
                                       operands.k_tiles * (part + 1) / kSplitK);
  typename Loop::Position stage;
  if (warp < Partials<Loop, kSplitK>::kPieces) {
    typename Loop::Sum sum = {};
    pdl_wait();
    if (work.end_step > work.first_step)
      loop.consume(sum, warp / 4, work.end_step - work.first_step, stage, [](int) {});
    if (const int row = work.row + 16 * warp; row < operands.m && work.col < operands.n) {
      float4* to = partials.piece(row, work.col, part) + threadIdx.x % 32;
#pragma unroll
      for (int i = 0; i < Loop::kCols / 2; i += 4) to[8 * i] = {sum[i], sum[i + 1], sum[i + 2], sum[i + 3]};
    }
  } else {
    if (warp == 4 * Loop::kConsumers) loop.produce_first(operands, work, stage);
    __syncwarp();
  }
  if constexpr (Loop::kPair == 2) leave_with_cluster();
}

// Small, so that its blocks wait beside the first kernel's.
constexpr int kAddingThreads = 128, kFinishingThreads = 64;

template <class Body, class Loop, int kSplitK>
__global__ void __launch_bounds__(kAddingThreads + kFinishingThreads)
    split_k_reduce_kernel(const Body body, const Partials<Loop, kSplitK> partials, int m) {
  constexpr int kPitch = Loop::kCols + 8, kTurns = Loop::kCols / 32, kAtOnce = kSplitK <= 4 ? 2 : 1;
  __shared__ __align__(16) float sums[16][kPitch];
  __shared__ Barrier ready;
  if (threadIdx.x == 0) ready.init(kAddingThreads);
  __syncthreads();
  pdl_launch_dependents_and_wait();
  const int row = blockIdx.x % partials.down * 16, col = blockIdx.x / partials.down * Loop::kCols;
  if (threadIdx.x >= kAddingThreads) {
    const AwaitedTile<Loop::kCols, typename Body::Index> tile{
        {sums[0], kPitch, row, col, min_of(16, m - row)}, &ready};
    run_awaited_epilogue<16, kFinishingThreads>(body, tile, threadIdx.x - kAddingThreads);
    return;
  }
#pragma unroll kAtOnce
  for (int turn = 0; turn < kTurns; ++turn) {
    const int quad = turn * kAddingThreads + threadIdx.x, lane = threadIdx.x % 32;
    const auto part_of = [&](int part) { return load<4>(&partials.piece(row, col, part)[quad].x); };
    auto total = part_of(0);
#pragma unroll
    for (int part = 1; part < kSplitK; ++part) total = total + part_of(part);
    float* to = &sums[lane / 4][quad / 32 * 8 + lane % 4 * 2];
    *reinterpret_cast<float2*>(to) = {total[0], total[1]};
    *reinterpret_cast<float2*>(to + 8 * kPitch) = {total[2], total[3]};
  }
  ready.arrive();
}

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kSplitK>
class SplitKGemm : public Step {
  using Loop = MainLoop<typename Body::Element, kTileM, kTileN, kStages, kMulticast, WindowOf<Body>>;
  static_assert(kTileM == 64 || kTileM == 128);

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    const auto matmul = body_.matmul();
    blocks_ =
        ceil_div(matmul.m, Loop::kPairRows) * ceil_div(matmul.n, Loop::kPairCols) * Loop::kPair * kSplitK;
    partials_ = {static_cast<float4*>(binding.workspace), int(ceil_div(matmul.m, 16))};
    pieces_ = partials_.down * ceil_div(matmul.n, kTileN);
    if (blocks_ == 0) return;
    operands_ = Loop::describe(matmul, window_of(body_));
    allow_shared_bytes(split_k_gemm_kernel<Loop, kSplitK>, sizeof(Loop));
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(split_k_gemm_kernel<Loop, kSplitK>, {blocks_, Loop::kThreads, sizeof(Loop), Loop::kPair},
               stream, operands_, partials_);
    launch_pdl(split_k_reduce_kernel<Body, Loop, kSplitK>, {pieces_, kAddingThreads + kFinishingThreads},
               stream, body_, partials_, operands_.m);
  }

 private:
  typename Loop::Operands operands_{};
  Body body_{};
  Partials<Loop, kSplitK> partials_{};
  unsigned blocks_ = 0, pieces_ = 0;
};

}  // namespace stitch::sm90
