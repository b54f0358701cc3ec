// The host twin of PersistentGemm.
#pragma once

#include <stitch/gemm/plain.h>

namespace stitch::sm90 {

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kGroupM, int kParts,
          int kEpilogueWarps = 3>
using PersistentGemm = plain::TiledGemm<Body, OutputOf<Body>, kTileM, kTileN / kParts>;

}  // namespace stitch::sm90
