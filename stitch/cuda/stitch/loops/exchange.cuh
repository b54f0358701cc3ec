// An all-gather of small values among the blocks of a cluster, through distributed shared memory.
#pragma once

#include <stitch/ptx/mbarrier.cuh>

namespace stitch {

// One block's place in a cluster of `kCluster`, whose blocks share `kRows` rows.
template <int kCluster, int kRows>
class ClusterExchange {
 public:
  static constexpr unsigned kBlocks = kCluster;

  // Calls `work(body, exchange)` for this block, once the previous kernel has finished.
  template <class Body, class Work>
  STITCH_DEVICE static void run(const Body& body, Work work) {
    pdl_launch_dependents();
    if (threadIdx.x < 2) arrived(threadIdx.x).init(1);
    sm90::fence_mbarrier_init_and_sync<true>();
    pdl_wait();
    ClusterExchange exchange;
    work(body, exchange);
  }

  template <class Kernel>
  static void prepare(Kernel* kernel) {
    sm90::allow_cluster_of(kernel, kCluster);
  }

  STITCH_DEVICE unsigned cluster() const { return blockIdx.x / kCluster; }
  STITCH_DEVICE int rank() const { return blockIdx.x % kCluster; }
  STITCH_DEVICE bool may_store() const { return true; }

  // Gives every block's values, by its rank and the row. For each row and each `peer` below kCluster, one
  // thread brings that row's `value`. A barrier of the block must lie between two calls.
  //
  // A block can be one exchange ahead of another, but not two, so they take turns on two sides.
  template <class T>
  STITCH_DEVICE const auto& all_gather(const T& value, int row, int peer) {
    static_assert(sizeof(T) % 4 == 0);
    __shared__ __align__(16) T values[2][kCluster][kRows];
    const int side = count_ % 2, phase = count_++ / 2 % 2;
    if (threadIdx.x == 0) arrived(side).arrive_expect_tx(sizeof values[0]);
    if (peer < kCluster) send(value, &values[side][rank()][row], arrived(side), peer);
    // Only the bytes that the barrier counts are read, so this needs no acquire that would flush L1.
    arrived(side).wait(phase);
    return values[side];
  }

 private:
  STITCH_DEVICE static sm90::Mbarrier& arrived(int side) {
    __shared__ sm90::Mbarrier barriers[2];
    return barriers[side];
  }

  template <class T>
  STITCH_DEVICE static void send(const T& value, T* to, sm90::Mbarrier& barrier, int peer) {
    using Piece = std::conditional_t<sizeof(T) % 16 == 0, uint32_t[4], float>;
    Piece pieces[sizeof(T) / sizeof(Piece)];
    memcpy(pieces, &value, sizeof(T));
#pragma unroll
    for (unsigned piece = 0; piece < sizeof(T) / sizeof(Piece); ++piece)
      sm90::st_async(reinterpret_cast<float*>(to) + piece * sizeof(Piece) / 4, pieces[piece], barrier, peer);
  }

  int count_ = 0;
};

}  // namespace stitch
