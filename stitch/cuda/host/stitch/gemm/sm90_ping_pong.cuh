// The host twin of PingPongGemm.
#pragma once

#include <stitch/gemm/plain.h>

namespace stitch::sm90 {

template <class Body, int kTileM, int kTileN, int kStages, Multicast kMulticast, int kGroupM>
using PingPongGemm = plain::TiledGemm<Body, OutputOf<Body>, 8, kTileN>;

}  // namespace stitch::sm90
