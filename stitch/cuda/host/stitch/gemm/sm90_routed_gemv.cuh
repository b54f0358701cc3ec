// The host twin of sm90::RoutedGemv.
#pragma once

#include <stitch/gemm/sm90_routed.cuh>

namespace stitch::sm90 {

template <class Body, int kK, int kTileN, bool kEarly>
using RoutedGemv = plain::RoutedGemm<Body, float, 64, kTileN, GroupProduct>;

}  // namespace stitch::sm90
