// Split-K's reduction inside a cluster, through distributed shared memory (DSMEM) and in a fixed order.
//
// Each split ends up with the sums of its own share of the tile's rows.
#pragma once

#include <stitch/gemm/sm90_main_loop.cuh>

namespace stitch::sm90 {

// The reduction where each split owns the rows of whole warps. The other splits send them from registers.
template <class Loop, int kSplitK>
struct PushedSums {
  static constexpr int kOwnWarps = Loop::kRows / kSplitK / 16, kQuads = Loop::kCols / 8;
  static_assert(kOwnWarps * kSplitK == 4 * Loop::kConsumers, "every consumer warp has an owner");

  // In the order of the accumulator's registers.
  alignas(16) float inbox[kSplitK - 1][kOwnWarps][kQuads][32][4];

  // Each consumer warp calls this, once the inboxes are free. True if `acc` then holds whole sums.
  STITCH_DEVICE bool reduce(typename Loop::Accumulator& acc, int warp, int split, Mbarrier& arrived) {
    const int owner = warp / kOwnWarps, place = warp % kOwnWarps, lane = threadIdx.x % 32;
    if (owner != split) {
      const int rank = cluster_rank() + (owner - split) * Loop::kMulticastBlocks;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        uint32_t words[4];
        memcpy(words, acc + 4 * quad, sizeof words);
        st_async(inbox[split - (split > owner)][place][quad][lane], words, arrived, rank);
      }
      return false;
    }
    arrived.wait_for_cluster(0);
#pragma unroll 1
    for (const auto& other : inbox) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const auto sums = load<4>(other[place][quad][lane]);
#pragma unroll
        for (int element = 0; element < 4; ++element) acc[4 * quad + element] += sums[element];
      }
    }
    return true;
  }
};

// The reduction for any other tile, which each block has stored: adds the other blocks' partial sums to this
// block's, in the `rows` rows from `own`.
template <class Loop, int kSplitK, int kPitch>
STITCH_DEVICE void pull_partial_sums(float (*own)[kPitch], int rows) {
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

}  // namespace stitch::sm90
