// The host twin of sm90::RoutedGemm.
#pragma once

#include <stitch/gemm/plain_routed.h>

namespace stitch::sm90 {

struct GroupProduct {
  template <class Body, class T>
  static auto of(const Body& body, RowTile tile, const T* rows) {
    const auto matmul = body.matmul();
    const Matrix<const T> weights{matmul.b + tile.group * matmul.n * matmul.b_pitch, matmul.b_pitch, true};
    return plain::multiply(Matmul<T>{{rows, matmul.k}, weights, 1, tile.rows, matmul.n, matmul.k}, 0);
  }
};

template <class Body, int kTileM, int kTileN, int kStages, int kParts, int kEpilogueWarps>
using RoutedGemm = plain::RoutedGemm<Body, typename Body::Element, kTileM, kTileN / kParts, GroupProduct>;

}  // namespace stitch::sm90
