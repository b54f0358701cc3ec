// A loop nest whose rows are each shared by a cluster of blocks, so that a long row stays in registers from a
// norm's statistics to its result. `Body` is as in loops.cuh, with a ClusterRowGroup for its `Threads`.
#pragma once

#include <stitch/common/reduce.cuh>
#include <stitch/loops/exchange.cuh>

namespace stitch {

// The threads of `kCluster` blocks that share a row, as RowGroup is for one block. Neighbouring threads take
// `kRows` neighbouring rows, so that a warp fills its sectors where a row has few elements side by side.
template <int kBlock, int kRows, int kCluster>
struct ClusterRowGroup {
  using Exchange = ClusterExchange<kCluster, kRows>;
  static constexpr int kThreads = kBlock, kPerBlock = kRows, kBlocks = kCluster;
  static constexpr int kInBlock = kBlock / kRows, kInWarp = 32 / kRows;
  static_assert(32 % kRows == 0 && kInBlock >= kCluster);

  Exchange& exchange;
  int rank;
  int64_t row;
  bool live;

  STITCH_DEVICE ClusterRowGroup(int64_t rows, Exchange& block)
      : exchange(block), rank(block.rank() * kInBlock + threadIdx.x / kRows) {
    const int64_t own = int64_t(block.cluster()) * kRows + threadIdx.x % kRows;
    live = own < rows && block.may_store();
    row = min_of(own, rows - 1);
  }

  // An all-reduce: every member gets the same total, bit for bit.
  template <class Combiner, class T>
  STITCH_DEVICE T total(T value) const {
    struct alignas(max_of(alignof(T), 4u)) Part {
      T value;
    };
    __shared__ Part warps[2][kBlock / 32][kRows];
    // A warp may write its next part while another still reads these.
    auto& parts = warps[side_ ^= 1];
    value = in_warp<Combiner, kInWarp, kRows>(value);
    if (threadIdx.x % 32 < kRows) parts[threadIdx.x / 32][threadIdx.x % kRows].value = value;
    __syncthreads();
    if (threadIdx.x / 32 * kInWarp < kCluster) value = total_of<Combiner>(parts);
    return total_of<Combiner>(exchange.all_gather(Part{value}, threadIdx.x % kRows, threadIdx.x / kRows));
  }

 private:
  // A warp's threads of each row divide its parts.
  template <class Combiner, class Part, int kParts>
  STITCH_DEVICE static auto total_of(const Part (&parts)[kParts][kRows]) {
    constexpr int kLanes = min_of(kInWarp, kParts & -kParts);
    const int lane = threadIdx.x / kRows % kLanes, own = threadIdx.x % kRows;
    auto value = parts[lane][own].value;
#pragma unroll
    for (int first = kLanes; first < kParts; first += kLanes)
      value = Combiner::combine(value, parts[first + lane][own].value);
    return in_warp<Combiner, kLanes, kRows>(value);
  }

  template <class Combiner, int kLanes, int kStride, class T>
  STITCH_DEVICE static T in_warp(T value) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      value = Combiner::combine(value, shuffle_xor(value, distance * kStride));
    return value;
  }

  mutable int side_ = 0;
};

template <class Body, int kMinBlocks>
__global__ void __launch_bounds__(Body::kBlock, kMinBlocks) cluster_loops_kernel(const Body body) {
  using Threads = typename Body::Threads;
  Threads::Exchange::run(body, [](const Body& own, auto& exchange) { own(Threads(own.groups(), exchange)); });
}

// `kMinBlocks` share an SM, which limits a thread's registers.
template <class Body, int kMinBlocks>
class ClusterLoopsStep : public Step {
  using Threads = typename Body::Threads;
  using Exchange = typename Threads::Exchange;

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    const int64_t blocks = ceil_div(body_.groups(), Threads::kPerBlock) * Exchange::kBlocks;
    if (blocks > INT32_MAX) throw Error("the step needs more blocks than a grid can hold");
    blocks_ = unsigned(blocks);
    Exchange::prepare(cluster_loops_kernel<Body, kMinBlocks>);
  }

  void launch(cudaStream_t stream) const override {
    launch_pdl(cluster_loops_kernel<Body, kMinBlocks>, {blocks_, Body::kBlock, 0, Exchange::kBlocks, true},
               stream, body_);
  }

 private:
  Body body_{};
  unsigned blocks_ = 0;
};

}  // namespace stitch
