// A non-persistent GEMM with cluster split-K for sm_90, for few tiles whose time goes into reading weights.
//
// A cluster takes one tile, and its blocks divide K. They reduce their float accumulators through distributed
// shared memory, in a fixed order.
#pragma once

#include <stitch/gemm/sm90_narrow_loop.cuh>

namespace stitch::sm90 {

// The split-K reduction: adds the other blocks' partial sums to this block's, in the `rows` rows from `own`.
template <class Loop, int kSplitK, int kPitch>
STITCH_DEVICE void reduce_split_k(float (*own)[kPitch], int rows) {
  constexpr int kQuads = Loop::kCols / 4;
  // A load from another block is slow, so several are issued before any is used.
  constexpr int kIterations =
      min_of(ceil_div(Loop::kRows / kSplitK * kQuads, Loop::kThreads), ceil_div(12, kSplitK));
  const int side = cluster_rank() % Loop::kMulticastBlocks, items = rows * kQuads;
  const auto quad = [&](int item) { return &own[item / kQuads][item % kQuads * 4]; };
  for (int first = threadIdx.x; first < items; first += kIterations * Loop::kThreads) {
    Vec<float, 4> partials[kIterations][kSplitK];
#pragma unroll
    for (int i = 0; i < kIterations * kSplitK; ++i) {
      const int item = first + i / kSplitK * Loop::kThreads,
                rank = i % kSplitK * Loop::kMulticastBlocks + side;
      const float* from = quad(item < items ? item : first);
      // Its own part is read as it will be written, so that no DSMEM read meets a write.
      partials[i / kSplitK][i % kSplitK] = rank == cluster_rank() ? load<4>(from) : load_dsmem(from, rank);
    }
#pragma unroll
    for (int iteration = 0; iteration < kIterations; ++iteration) {
#pragma unroll
      for (int split = 1; split < kSplitK; ++split)
        partials[iteration][0] = partials[iteration][0] + partials[iteration][split];
      if (first + iteration * Loop::kThreads < items)
        store<4>(quad(first + iteration * Loop::kThreads), partials[iteration][0]);
    }
  }
}

// As many blocks as fit in an SM's shared memory should also fit in its registers.
template <class Loop>
constexpr int kBlocksPerSm =
    Loop::kNeedsManyRegisters ? 1
                              : max_of(1, min_of(int(228 * 1024 / (sizeof(Loop) + 1024)),
                                                 65536 / (Loop::kThreads * (Loop::kCols / 2 + 32))));

template <class Body, class Loop, int kStages, int kSplitK, int kPrefetch>
__global__ void __launch_bounds__(Loop::kThreads, kBlocksPerSm<Loop>)
    cluster_split_k_gemm_kernel(const __grid_constant__ typename Loop::Operands operands, const Body body) {
  using Staged = StagedOutput<OutputOf<Body>, Loop::kRows, kSplitK>;
  constexpr int kCluster = kSplitK * Loop::kMulticastBlocks, kPitch = Loop::kCols + 8,
                kOwnRows = Loop::kRows / kSplitK;
  static_assert(Loop::kRows * kPitch * sizeof(Staged) <= sizeof(Loop::stages), "the sums reuse the stages");
  Loop& loop = shared_storage_in_register<Loop>();
  const auto sums = reinterpret_cast<Staged(*)[kPitch]>(loop.stages);
  const int warp = warp_index();
  if (threadIdx.x == 0) loop.init(operands);
  fence_mbarrier_init_and_sync<Loop::kMulticastBlocks == 2>();

  const int tile = blockIdx.x / kCluster, split = blockIdx.x % kCluster / Loop::kMulticastBlocks;
  const int down = ceil_div(operands.m, Loop::kPairRows);
  const Work work = Loop::tile_of_pair(tile % down, tile / down, operands.k_tiles * split / kSplitK,
                                       operands.k_tiles * (split + 1) / kSplitK);
  const int rows = min_of(Loop::kRows, operands.m - work.row);
  typename Loop::State stage;
  typename Loop::Accumulator acc = {};
  const int first_row = split * kOwnRows, own_rows = min_of(kOwnRows, rows - first_row);
  const OutputTile<Staged, Loop::kCols, typename Body::Index> output{
      sums[first_row], kPitch, work.row + first_row, work.col, own_rows};
  const auto early_values = [&] { return first_row_values(body, output, threadIdx.x, Loop::kThreads); };
  decltype(early_values()) row_values;
  const bool is_consumer = warp < 4 * Loop::kConsumers;
  if (is_consumer) {
    pdl_wait();
    // Their loads take no longer than the first k-tile's.
    row_values = early_values();
    if (work.end_k_tile > work.first_k_tile) loop.consume(acc, warp / 4, operands, work, stage, [](int) {});
  } else {
    if (warp == 4 * Loop::kConsumers) loop.template produce_first<kPrefetch>(operands, work, stage);
    __syncwarp();
    pdl_wait();
    row_values = early_values();
  }
  // A barrier of the consumers alone would do, but after one compute-sanitizer overlooks the block's next.
  __syncthreads();
  if (is_consumer) Loop::store_tile(sums, acc, warp, rows);

  if constexpr (kSplitK > 1) {
    sync_cluster();
    reduce_split_k<Loop, kSplitK>(sums + first_row, own_rows);
  }
  // No block may leave while another can still read its sums or signal its barriers.
  if constexpr (kCluster > 1) sync_cluster();
  __syncthreads();
  constexpr int kInFlight = min_of(4, ceil_div(kOwnRows * Loop::kCols / Body::kVector, Loop::kThreads));
  run_epilogue<kInFlight>(body, output, threadIdx.x, Loop::kThreads, row_values);
}

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kSplitK, int kPrefetch>
class ClusterSplitKGemm : public Step {
  using Loop = LoopOf<Body, kTileM, kTileN, kStages, kMulticast>;
  static constexpr size_t kSharedBytes = sizeof(Loop);
  static constexpr unsigned kCluster = kSplitK * Loop::kMulticastBlocks;

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    const auto matmul = body_.matmul();
    blocks_ = ceil_div(matmul.m, Loop::kPairRows) * ceil_div(matmul.n, Loop::kPairCols) * kCluster;
    if (blocks_ == 0) return;
    operands_ = Loop::describe(matmul, window_of(body_));
    allow_shared_bytes(cluster_split_k_gemm_kernel<Body, Loop, kStages, kSplitK, kPrefetch>, kSharedBytes);
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(cluster_split_k_gemm_kernel<Body, Loop, kStages, kSplitK, kPrefetch>,
               {blocks_, Loop::kThreads, kSharedBytes, kCluster}, stream, operands_, body_);
  }

 private:
  typename Loop::Operands operands_{};
  Body body_{};
  unsigned blocks_ = 0;
};

}  // namespace stitch::sm90
