// The host twin of ClusterExchange. The shim runs one block at a time, so one block plays the whole cluster.
//
// It goes through the ranks in rehearsals that store nothing. Each settles the values of one more exchange.
#pragma once

#include <stitch/common/vec.cuh>

#include <deque>

namespace stitch {

template <int kCluster, int kRows>
class ClusterExchange {
 public:
  static constexpr unsigned kBlocks = 1;

  template <class Body, class Work>
  static void run(const Body& body, Work work) {
    // An index that comes of an unsettled value may be out of range.
    int32_t ignored;
    Body rehearsed = body;
    if constexpr (requires { body.fault; }) rehearsed.fault = &ignored;
    int exchanges = 1;
    for (int settled = 0; settled <= exchanges; ++settled) {
      const bool is_last = settled == exchanges;
      for (int rank = 0; rank < kCluster; ++rank) {
        ClusterExchange exchange(rank, is_last);
        work(is_last ? body : rehearsed, exchange);
        exchanges = exchange.count_;
        __syncthreads();
      }
    }
  }

  template <class Kernel>
  static void prepare(Kernel*) {}

  unsigned cluster() const { return blockIdx.x; }
  int rank() const { return rank_; }
  bool may_store() const { return may_store_; }

  template <class T>
  const auto& all_gather(const T& value, int row, int peer) {
    struct Values {
      T of[kCluster][kRows];
    };
    static std::deque<Values> exchanged;
    if (int(exchanged.size()) <= count_) exchanged.resize(count_ + 1);
    auto& values = exchanged[count_++].of;
    if (peer == kCluster - 1 - rank_ && !may_store_) values[rank_][row] = value;
    __syncthreads();
    return values;
  }

 private:
  ClusterExchange(int rank, bool may_store) : rank_(rank), may_store_(may_store) {}

  int rank_, count_ = 0;
  bool may_store_;
};

}  // namespace stitch
