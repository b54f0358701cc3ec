// The host twin of SkinnyGemm.
#pragma once

#include <stitch/gemm/plain.h>

namespace stitch::sm90 {

template <class Body, int kTileM, int kTileN, int kKBlocks, int kStages, int kSplitK, bool kLatePdl>
using SkinnyGemm = plain::TiledGemm<Body, float, kTileM, kTileN, plain::DenseProduct<HasNorm<Body>>>;

}  // namespace stitch::sm90
