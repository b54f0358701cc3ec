// The host twin of ClusterSplitKGemm.
#pragma once

#include <stitch/gemm/plain.h>

namespace stitch::sm90 {

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kSplitK, int kPrefetch>
using ClusterSplitKGemm =
    plain::TiledGemm<Body, StagedOutput<OutputOf<Body>, kTileM, kSplitK>, kTileM / kSplitK, kTileN>;

}  // namespace stitch::sm90
