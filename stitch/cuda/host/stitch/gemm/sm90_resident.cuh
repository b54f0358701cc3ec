// The host twin of ResidentGemm.
#pragma once

#include <stitch/gemm/plain.h>

namespace stitch::sm90 {

template <class Body, int kTileN, int kKTiles, int kSplitK, int kInFlight>
using ResidentGemm = plain::TiledGemm<Body, float, 8, kTileN, plain::DenseProduct<HasNorm<Body>>>;

}  // namespace stitch::sm90
