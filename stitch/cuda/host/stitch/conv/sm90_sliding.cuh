// The host twin of SlidingConvolution.
#pragma once

#include <stitch/gemm/plain.h>

namespace stitch::sm90 {

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kEpilogueWarps>
using SlidingConvolution = plain::TiledGemm<WithHalos<Body>, typename Body::Element, kTileM, kTileN>;

}  // namespace stitch::sm90
