// An output tile that epilogue warps wait for on an mbarrier.
//
// They start before the GEMM has finished, so that their own loads, such as a residual's, are back by then.
#pragma once

#include <stitch/gemm/epilogue.cuh>
#include <stitch/ptx/mbarrier.cuh>

namespace stitch::sm90 {

template <int kCols, class Index, class T = float>
struct AwaitedTile : OutputTile<T, kCols, Index> {
  const Mbarrier* ready;

  STITCH_DEVICE const T* output_row(int own) const {
    ready->wait(0);
    return OutputTile<T, kCols, Index>::output_row(own);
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
