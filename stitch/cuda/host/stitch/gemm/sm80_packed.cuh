// The host twin of sm80::PackedGemm.
#pragma once

#include <stitch/gemm/plain_packed.h>

namespace stitch::sm80 {

template <class Body, int kTileM, int kTileN, int kWarpsN, int kWarpsK, int kStages>
using PackedGemm = plain::TiledGemm<Body, float, kTileM, kTileN, plain::PackedProduct>;

}  // namespace stitch::sm80
