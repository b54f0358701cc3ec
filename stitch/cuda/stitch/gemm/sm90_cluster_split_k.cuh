// A non-persistent GEMM for sm_90, for few tiles.
//
// A cluster takes one tile, and its blocks may divide K. A large tile's epilogue is run by the whole block. A
// small one's has warps of its own, whose loads are back before the main loop has ended.
#pragma once

#include <stitch/gemm/sm90_awaited_tile.cuh>
#include <stitch/gemm/sm90_cluster_reduction.cuh>
#include <stitch/gemm/sm90_narrow_loop.cuh>

namespace stitch::sm90 {

// As many blocks as fit in an SM's shared memory should also fit in its registers.
template <class Loop>
constexpr int kBlocksPerSm =
    Loop::kNeedsManyRegisters ? 1
                              : max_of(1, min_of(int(228 * 1024 / (sizeof(Loop) + 1024)),
                                                 65536 / (Loop::kThreads * (Loop::kCols / 2 + 32))));

// The kernel's shared memory. After the main loop, its stages take the output tile and the partial sums.
template <class Body, class MainLoop, int kSplitK>
struct ClusterStorage {
  using Loop = MainLoop;
  using Staged = StagedOutput<OutputOf<Body>, Loop::kRows, kSplitK>;
  static constexpr int kSplits = kSplitK, kOwnRows = Loop::kRows / kSplitK, kPitch = Loop::kCols + 8;
  static constexpr bool kPushes =
                            kSplitK > 1 && Loop::kRows >= 64 && kOwnRows % 16 == 0 && !SwapsOperands<Body>,
                        kPulls = kSplitK > 1 && !kPushes;
  // Eleven warps can have the loads of all of such a tile's chunks under way.
  static constexpr bool kIsSmall = Loop::kRows >= 64 &&
                                   Loop::kRows * Loop::kCols <= min_of(12288, 10240 * kSplitK) && !kPulls &&
                                   sizeof(typename Body::Element) > 1 && !IsEmulated<Body>;
  static constexpr int kEpilogueWarps = kIsSmall && kBlocksPerSm<Loop> == 1 ? 11 : 0;
  static constexpr int kConsumerThreads = Loop::kConsumers * kWarpgroup;
  static constexpr int kThreads =
      kEpilogueWarps ? kConsumerThreads + 32 * (1 + kEpilogueWarps) : Loop::kThreads;
  static constexpr int kEpilogueThreads = kEpilogueWarps ? 32 * kEpilogueWarps : kThreads;
  static_assert(Loop::kRows * kPitch * sizeof(Staged) <= sizeof(Loop::stages));

  Loop loop;
  Mbarrier partial_sums_arrived, output_ready;

  STITCH_DEVICE void init(const typename Loop::Operands& operands) {
    init_main_loop(loop, operands);
    output_ready.init(kPushes ? 2 * kOwnRows : kConsumerThreads);
    if constexpr (kPushes) {
      partial_sums_arrived.init(1);
      partial_sums_arrived.arrive_expect_tx(sizeof(PushedSums<Loop, kSplitK>));
    }
  }

  STITCH_DEVICE auto tile() { return reinterpret_cast<Staged(*)[kPitch]>(loop.stages); }

  // Takes a consumer warp's accumulator to the output tile.
  STITCH_DEVICE void hand_over(typename Loop::Accumulator& acc, int warp, int split, int rows) {
    if constexpr (kPushes) {
      auto& sums = *reinterpret_cast<PushedSums<Loop, kSplitK>*>(tile()[kOwnRows]);
      if (!sums.reduce(acc, warp, split, partial_sums_arrived)) return;
      Loop::store_tile(tile(), acc, warp % sums.kOwnWarps, kOwnRows);
    } else {
      Loop::sync_consumers();
      Loop::store_tile(tile(), acc, warp, rows);
    }
    output_ready.arrive();
  }
};

template <class Body, class Storage, int kPrefetch>
__global__ void __launch_bounds__(Storage::kThreads, kBlocksPerSm<typename Storage::Loop>)
    cluster_split_k_gemm_kernel(const __grid_constant__ typename Storage::Loop::Operands operands,
                                const Body body) {
  using Loop = typename Storage::Loop;
  constexpr int kSplitK = Storage::kSplits, kCluster = kSplitK * Loop::kMulticastBlocks,
                kOwnRows = Storage::kOwnRows, kEpilogueThreads = Storage::kEpilogueThreads;
  constexpr bool kIsAwaited = kEpilogueThreads < Storage::kThreads;
  Storage& shared = shared_storage_in_register<Storage>();
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.init(operands);
  const unsigned tile = blockIdx.x / kCluster, down = ceil_div(unsigned(operands.m), Loop::kSupertileRows);
  const int split = blockIdx.x % kCluster / Loop::kMulticastBlocks;
  const Work work = Loop::tile_in_supertile(tile % down, tile / down, operands.k_tiles * split / kSplitK,
                                            operands.k_tiles * (split + 1) / kSplitK);
  fence_mbarrier_init_and_sync<(Loop::kMulticastBlocks > 1)>();

  const int rows = min_of(Loop::kRows, operands.m - work.row), first_row = split * kOwnRows;
  const auto own = shared.tile() + (Storage::kPulls ? first_row : 0);
  const OutputTile<typename Storage::Staged, Loop::kCols, typename Body::Index> output{
      own[0], Storage::kPitch, work.row + first_row, work.col, min_of(kOwnRows, rows - first_row)};
  const int thread = threadIdx.x - (Storage::kThreads - kEpilogueThreads);
  const bool is_consumer = warp < 4 * Loop::kConsumers;
  typename Loop::State stage;
  typename Loop::Accumulator acc = {};
  if (is_consumer) {
    if (warp == 0) prefetch_columns(body, work.col, Loop::kCols);
    shared.loop.wait_for_previous_kernel();
    if (warp == 0) prefetch_rows(body, output.row, output.rows);
    if (work.end_k_tile > work.first_k_tile)
      shared.loop.consume(acc, warp / 4, operands, work, stage, [](int) {});
  } else {
    if (warp == 4 * Loop::kConsumers) shared.loop.template produce_first<kPrefetch>(operands, work, stage);
    __syncwarp();
    pdl_wait();
  }

  if constexpr (Storage::kPulls) {
    // A barrier of the consumers alone would do, but after one compute-sanitizer overlooks the block's next.
    __syncthreads();
    if (is_consumer) Loop::store_tile(shared.tile(), acc, warp, rows);
    sync_cluster();
    pull_partial_sums<Loop, kSplitK>(own, output.rows);
    cluster_arrive();
    __syncthreads();
  } else {
    if constexpr (Storage::kPushes) {
      // The inboxes are free once every block's main loop has ended.
      cluster_arrive_relaxed();
      cluster_wait();
    }
    if (is_consumer) shared.hand_over(acc, warp, split, rows);
    if constexpr (!kIsAwaited) shared.output_ready.wait(0);
  }
  constexpr int kInFlight =
      min_of(4, ceil_div(kOwnRows * Loop::kCols / (Body::kVector * Body::kRatio), kEpilogueThreads));
  if constexpr (!kIsAwaited) {
    run_epilogue<kInFlight>(body, output, thread, kEpilogueThreads);
  } else if (thread >= 0) {
    using Awaited = AwaitedTile<Loop::kCols, typename Body::Index, typename Storage::Staged>;
    run_epilogue<kInFlight>(body, Awaited{output, &shared.output_ready}, thread, kEpilogueThreads);
  }
  if (warp == 4 * Loop::kConsumers) shared.loop.drain(stage);
  // No block may leave while another can still read its sums.
  if constexpr (Storage::kPulls) cluster_wait();
}

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kSplitK, int kPrefetch>
class ClusterSplitKGemm : public Step {
  using Loop = LoopOf<Body, kTileM, kTileN, kStages, kMulticast>;
  using Storage = ClusterStorage<Body, Loop, kSplitK>;
  static constexpr auto kKernel = cluster_split_k_gemm_kernel<Body, Storage, kPrefetch>;
  static constexpr unsigned kCluster = kSplitK * Loop::kMulticastBlocks;

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    const auto matmul = body_.matmul();
    blocks_ = ceil_div(matmul.m, Loop::kSupertileRows) * ceil_div(matmul.n, Loop::kSupertileCols) * kCluster;
    if (blocks_ == 0) return;
    operands_ = Loop::describe(matmul, window_of(body_));
    allow_shared_bytes(kKernel, sizeof(Storage));
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(kKernel, {blocks_, Storage::kThreads, sizeof(Storage), kCluster}, stream, operands_, body_);
  }

 private:
  typename Loop::Operands operands_{};
  Body body_{};
  unsigned blocks_ = 0;
};

}  // namespace stitch::sm90
