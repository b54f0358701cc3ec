// The order in which the blocks of a persistent GEMM take the output's tiles.
#pragma once

#include <stitch/gemm/sm90_main_loop.cuh>

namespace stitch::sm90 {

// Grouped rasterisation: goes down `kGroupM` tile rows before moving right, so that tiles in flight share L2.
template <class Loop, int kGroupM>
struct TileScheduler {
  static constexpr int kSupertilesInGroup = ceil_div(kGroupM * Loop::kRows, Loop::kSupertileRows);
  int m, down, across, k_tiles;

  STITCH_INLINE explicit TileScheduler(const typename Loop::Operands& operands)
      : m(operands.m),
        down(ceil_div(operands.m, Loop::kSupertileRows)),
        across(ceil_div(operands.n, Loop::kSupertileCols)),
        k_tiles(operands.k_tiles) {}

  STITCH_INLINE int count() const { return down * across; }

  // The size of the grid.
  unsigned blocks(int sm_count) const {
    return min_of(count(), sm_count / Loop::kMulticastBlocks) * Loop::kMulticastBlocks;
  }

  STITCH_DEVICE Work operator[](unsigned index) const {
    const unsigned top =
        down <= kSupertilesInGroup ? 0 : index / (kSupertilesInGroup * across) * kSupertilesInGroup;
    const unsigned height = min_of(kSupertilesInGroup, down - top), inside = index - top * across;
    return Loop::tile_in_supertile(top + inside % height, inside / height, 0, k_tiles);
  }

  // The columns of a tile from `first_col`, which lie at `data`.
  template <int kCols, class Index, class T>
  STITCH_DEVICE OutputTile<T, kCols, Index> output(int index, const T* data, int pitch, int first_col) const {
    const Work work = (*this)[index];
    return {data, pitch, work.row, work.col + first_col, min_of(Loop::kRows, m - work.row)};
  }
};

// What a step holds whose resident blocks walk a `TileScheduler`'s tiles.
template <class Body, class Loop, int kGroupM>
class ScheduledStep : public Step {
 protected:
  // Whether there is anything to launch.
  bool schedule(const Binding& binding) {
    body_ = Body::bind(binding);
    const auto matmul = body_.matmul();
    blocks_ = 0;
    if (matmul.m == 0 || matmul.n == 0) return false;
    operands_ = Loop::describe(matmul, window_of(body_));
    blocks_ = TileScheduler<Loop, kGroupM>(operands_).blocks(binding.sm_count);
    return true;
  }

  typename Loop::Operands operands_{};
  Body body_{};
  unsigned blocks_ = 0;
};

}  // namespace stitch::sm90
