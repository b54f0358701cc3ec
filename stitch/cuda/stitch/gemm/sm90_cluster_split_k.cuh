// A matmul with few tiles, whose time goes into reading its weights. A cluster takes one tile, its blocks
// divide the depth, and they add their float sums through distributed shared memory in a fixed order.
#pragma once

#include <stitch/gemm/sm90_main_loop.cuh>

namespace stitch::sm90 {

// Adds the other blocks' sums to this block's, in the `rows` rows from `own`.
template <class Loop, int kSplitK, int kPitch>
STITCH_DEVICE void gather_sums(float (*own)[kPitch], int rows) {
  constexpr int kQuads = Loop::kCols / 4;
  // A load from another block is slow, so several are issued before any is used.
  constexpr int kTurns =
      min_of(ceil_div(Loop::kRows / kSplitK * kQuads, Loop::kThreads), ceil_div(12, kSplitK));
  const int side = cluster_rank() % Loop::kPair, items = rows * kQuads;
  const auto quad = [&](int item) { return &own[item / kQuads][item % kQuads * 4]; };
  for (int first = threadIdx.x; first < items; first += kTurns * Loop::kThreads) {
    Vec<float, 4> parts[kTurns][kSplitK];
#pragma unroll
    for (int i = 0; i < kTurns * kSplitK; ++i) {
      const int item = first + i / kSplitK * Loop::kThreads, rank = i % kSplitK * Loop::kPair + side;
      const float* from = quad(item < items ? item : first);
      // Its own part is read as it will be written, so that no read through the cluster meets a write.
      parts[i / kSplitK][i % kSplitK] = rank == cluster_rank() ? load<4>(from) : load_from_block(from, rank);
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
      for (int part = 1; part < kSplitK; ++part) parts[turn][0] = parts[turn][0] + parts[turn][part];
      if (first + turn * Loop::kThreads < items)
        store<4>(quad(first + turn * Loop::kThreads), parts[turn][0]);
    }
  }
}

// As many blocks as fit in an SM's shared memory should also fit in its registers.
template <class Loop>
constexpr int kBlocksPerSm = max_of(
    1, min_of(int(228 * 1024 / (sizeof(Loop) + 1024)), 65536 / (Loop::kThreads * (Loop::kCols / 2 + 32))));

template <class Body, class Loop, int kStages, int kSplitK, int kPrefetch>
__global__ void __launch_bounds__(Loop::kThreads, kBlocksPerSm<Loop>)
    cluster_split_k_gemm_kernel(const __grid_constant__ typename Loop::Operands operands, const Body body) {
  using Held = HeldProduct<typename Body::Element, Loop::kRows, kSplitK>;
  constexpr int kCluster = kSplitK * Loop::kPair, kPitch = Loop::kCols + 8, kOwnRows = Loop::kRows / kSplitK;
  static_assert(Loop::kRows * kPitch * sizeof(Held) <= sizeof(Loop::stages), "the sums reuse the stages");
  Loop& loop = held_shared_storage<Loop>();
  const auto sums = reinterpret_cast<Held(*)[kPitch]>(loop.stages);
  const int warp = warp_index();
  if (threadIdx.x == 0) loop.init(operands);
  publish_barriers<Loop::kPair == 2>();

  const int tile = blockIdx.x / kCluster, part = blockIdx.x % kCluster / Loop::kPair;
  const int down = ceil_div(operands.m, Loop::kPairRows);
  const Work work = Loop::tile_of_pair(tile % down, tile / down, operands.k_tiles * part / kSplitK,
                                       operands.k_tiles * (part + 1) / kSplitK);
  const int rows = min_of(Loop::kRows, operands.m - work.row);
  PipelineState<kStages> stage;
  typename Loop::Sum sum = {};
  const bool is_consumer = warp < 4 * Loop::kConsumers;
  if (is_consumer) {
    pdl_wait();
    if (work.end_step > work.first_step)
      loop.consume(sum, warp / 4, work.end_step - work.first_step, stage, [](int) {});
  } else {
    if (warp == 4 * Loop::kConsumers) loop.template produce_first<kPrefetch>(operands, work, stage);
    __syncwarp();
    pdl_wait();
  }
  // A barrier of the consumers alone would do, but after one compute-sanitizer overlooks the block's next.
  __syncthreads();
  if (is_consumer) Loop::put(sums, sum, warp, rows);

  const int first_row = part * kOwnRows, own_rows = min_of(kOwnRows, rows - first_row);
  if constexpr (kSplitK > 1) {
    sync_cluster();
    gather_sums<Loop, kSplitK>(sums + first_row, own_rows);
  }
  // No block may leave while another can still read its sums or signal its barriers.
  if constexpr (kCluster > 1) sync_cluster();
  __syncthreads();
  using Tile = ProductTile<Held, Loop::kCols, typename Body::Index>;
  constexpr int kInFlight = min_of(4, ceil_div(kOwnRows * Loop::kCols / Body::kVector, Loop::kThreads));
  run_epilogue<kInFlight>(body, Tile{sums[first_row], kPitch, work.row + first_row, work.col, own_rows},
                          threadIdx.x, Loop::kThreads);
}

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kSplitK, int kPrefetch>
class ClusterSplitKGemm : public Step {
  using Loop = MainLoop<typename Body::Element, kTileM, kTileN, kStages, kMulticast, WindowOf<Body>>;
  static constexpr size_t kSharedBytes = sizeof(Loop);
  static constexpr unsigned kCluster = kSplitK * Loop::kPair;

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
