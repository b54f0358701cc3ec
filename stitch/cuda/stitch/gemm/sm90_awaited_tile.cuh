// For warps that only run an epilogue. They start it before the product is there, so that its own loads,
// such as a residual's, are back by then.
#pragma once

#include <stitch/gemm/epilogue.cuh>
#include <stitch/ptx/mbarrier.cuh>

namespace stitch::sm90 {

template <int kCols, class Index>
struct AwaitedTile : ProductTile<float, kCols, Index> {
  const Barrier* ready;

  STITCH_DEVICE const float* product_of(int own) const {
    ready->wait(0);
    return ProductTile<float, kCols, Index>::product_of(own);
  }
};

// `kThreads` threads take a tile of up to `kRows` rows.
template <int kRows, int kThreads, class Body, int kCols>
STITCH_DEVICE void run_awaited_epilogue(const Body& body,
                                        const AwaitedTile<kCols, typename Body::Index>& tile, int thread) {
  constexpr int kInFlight = min_of(4, ceil_div(kRows * kCols / (Body::kVector * Body::kRatio), kThreads));
  run_epilogue<kInFlight>(body, tile, thread, kThreads);
}

}  // namespace stitch::sm90
