// How the tiles of an sm80::Gemm divide the columns, where a convolution has groups.
//
// Such a `Body` has `kGroups` and `kGroupFilters`, and its window has one group's channels.
#pragma once

#include <stitch/gemm/epilogue.cuh>

namespace stitch::sm80 {

template <class Body>
concept HasGroups = requires { Body::kGroups; };

// The columns that a tile of `kTileN` computes. It keeps to one group, so they divide a group's filters.
template <class Body, int kTileN>
constexpr int used_columns() {
  int cols = kTileN;
  if constexpr (HasGroups<Body>) {
    while (Body::kGroupFilters % cols != 0) cols -= Body::kVector;
  }
  return cols;
}

}  // namespace stitch::sm80
