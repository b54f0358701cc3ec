// The host twin of sm90::PackedGemm.
#pragma once

#include <stitch/gemm/plain_packed.h>

namespace stitch::sm90 {

template <class Body, int kTileM, int kTileN, int kWarpsN, int kWarpsK, int kStages, int kSplitK,
          bool kLatePdl>
using PackedGemm = plain::TiledGemm<Body, float, ceil_div(kTileM, kSplitK), kTileN, plain::PackedProduct>;

}  // namespace stitch::sm90
