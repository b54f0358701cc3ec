// The host twin of sm80::RoutedPackedGemm.
#pragma once

#include <stitch/gemm/plain_packed.h>
#include <stitch/gemm/plain_routed.h>

namespace stitch::sm80 {

struct PackedGroupProduct {
  template <class Body, class T>
  static auto of(const Body& body, RowTile tile, const T* rows) {
    auto packed = body.packed().of_group(tile.group);
    packed.a = rows, packed.pitch = packed.k, packed.m = tile.rows;
    return plain::multiply(packed);
  }
};

template <class Body, int kTileM, int kTileN, int kWarpsN, int kWarpsK, int kStages, bool kWgmma>
using RoutedPackedGemm = plain::RoutedGemm<Body, float, kTileM, kTileN, PackedGroupProduct>;

}  // namespace stitch::sm80
