// The TMA boxes that load one operand's tile.
//
// TMA is slow to fill rows past a matrix's end with zeros, and holds up other SMs' loads while it does. So
// the edge, the rows after the last whole box, has a tensor map with a shorter box. The rest of such a tile
// is junk, as are the outputs that come of it.
#pragma once

#include <stitch/gemm/epilogue.cuh>
#include <stitch/ptx/tma.cuh>

namespace stitch::sm90 {

// A box that lies wholly past the end loads the edge too, so that is never empty.
template <int kBoxRows>
STITCH_INLINE int edge_rows(int rows) {
  return max_of(unsigned(rows) % kBoxRows, 1u);
}

template <int kBoxRows, class T>
CUtensorMap edge_map(const Matrix<const T>& matrix, int64_t rows, int64_t k) {
  return tensor_map(matrix.data, {k, rows}, {matrix.pitch}, edge_rows<kBoxRows>(int(rows)));
}

struct Box {
  const CUtensorMap* map;
  int row;
};

// `kBoxes` boxes from row `first` of a matrix of `rows`. There is one for each block that multicasts.
template <int kBoxRows, int kBoxes, bool kHasEdge>
struct OperandTile {
  int first, rows;

  STITCH_DEVICE bool is_whole(int index) const { return !kHasEdge || first + (index + 1) * kBoxRows <= rows; }

  STITCH_DEVICE Box box(int index, const CUtensorMap& whole, const CUtensorMap& edge) const {
    return is_whole(index) ? Box{&whole, first + index * kBoxRows}
                           : Box{&edge, rows - edge_rows<kBoxRows>(rows)};
  }

  // Of one k-tile.
  STITCH_DEVICE int bytes() const {
    int loaded = 0;
#pragma unroll
    for (int index = 0; index < kBoxes; ++index)
      loaded += is_whole(index) ? kBoxRows : edge_rows<kBoxRows>(rows);
    return loaded * kTileRowBytes;
  }
};

}  // namespace stitch::sm90
